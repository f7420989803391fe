"""The strategies on CUDA, against the CPU."""

import pytest
import torch

from kfp_rlhf.trainer.config.strategies import STRATEGIES
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.store.artifact import Artifact
from tests import ranks
from tests.stages import assert_same_result, assert_same_within_rounding, opened, strategy

pytestmark = pytest.mark.gpu

SHARED = [name for name in STRATEGIES if name != "naive"]
IN_FP32 = ["sft-lora-recomputed llama", "reward-frozen llama", "ppo-offloaded gpt2"]
IN_HALF = ["sft-bf16 llama", "reward-fp16 llama", "ppo-hot-bf16 gpt2", "ppo-once-hot-bf16 gpt2"]
CASES = [(each, name) for each in SHARED for name in IN_HALF + ([] if "gemini" in each else IN_FP32)]


@pytest.fixture(scope="module")
def on_the_cpu(case, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("cpu"), {name: case(name) for name in IN_FP32 + IN_HALF}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        ranks.launch(folder, 1, cases)
    return folder


@pytest.fixture(scope="module", params=[1, 2])
def on_gpus(request, case, tmp_path_factory):
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"it needs {request.param} GPUs")
    folder = tmp_path_factory.mktemp("cuda")
    cases = {f"{each} {name}": (case(name)[0], case(name)[1] | {"strategy": each}) for each, name in CASES}
    ranks.launch(folder, request.param, cases)
    return folder


@pytest.mark.parametrize(("each", "name"), CASES)
def test_gpus_give_the_cpus_result(on_gpus, on_the_cpu, each, name):
    compare = assert_same_result if name in IN_FP32 else assert_same_within_rounding
    compare(Artifact.open(on_gpus / f"{each} {name}"), Artifact.open(on_the_cpu / name))


def test_an_offloaded_model_is_on_the_gpu_only_while_it_runs(tiny_model):
    placed = strategy(offload_inference_models=True)
    model = placed.frozen(LanguageModel.load(opened(tiny_model("llama"))))
    before = {weight.device.type for weight in model.parameters()}
    with placed.passes(model):
        during = {weight.device.type for weight in model.parameters()}
    assert (before, during, {weight.device.type for weight in model.parameters()}) == ({"cpu"}, {"cuda"}, {"cpu"})


def test_cuda_mem_frac_caps_what_a_process_can_take():
    device = strategy(cuda_mem_frac=0.1).device
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(torch.cuda.get_device_properties(device).total_memory // 5, dtype=torch.uint8, device=device)
    finally:
        strategy(cuda_mem_frac=1)
