"""What gloo cannot show: NCCL's collectives, CUDA's streams, and the grouped kernels."""

import pytest
import torch

from kfp_rlhf.trainer.store.artifact import Artifact
from tests import ranks
from tests.stages import assert_same_result, curve

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs"),
]

LAYOUTS = {
    "ep": {"plugin": "ep", "comm_overlap": True, "load_balance": True, "load_balance_interval": 1},
    "ep_zero": {"plugin": "ep_zero", "extra_dp_size": 2, "zero_stage": 2},
    "hybrid": {"plugin": "hybrid", "microbatch_size": 1, "gradient_checkpointing": True},
}
NAMES = ["moe idle", "moe-lora openmoe", "moe-bf16 granitemoe", "moe-lora-fp16 mixtral"]


@pytest.fixture(scope="module")
def together(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    cases = {f"{name} {key}": ("moe", case(name)[1] | layout) for name in NAMES for key, layout in LAYOUTS.items()}
    ranks.launch(folder, 2, cases)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_two_gpus_match_one(alone, together, name, layout):
    ours = Artifact.open(together / f"{name} {layout}")
    if "16" in name:
        assert curve(ours) == pytest.approx(curve(alone(name)), abs=0.02)
    else:
        assert_same_result(ours, alone(name))
