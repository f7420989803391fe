"""The strategies on CUDA, against the CPU."""

import contextlib
import functools
import gc
import subprocess

import pytest
import torch

from kfp_rlhf.trainer.config.strategies import STRATEGIES
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.store.artifact import Artifact
from tests import ranks, tiny
from tests.stages import assert_same_result, assert_same_within_rounding, opened, run, strategy

pytestmark = pytest.mark.gpu

SHARED = [name for name in STRATEGIES if name != "naive"]
IN_FP32 = ["sft-lora-recomputed llama", "reward-frozen llama", "ppo-offloaded gpt2"]
IN_HALF = ["sft-bf16 llama", "reward-fp16 llama", "ppo-hot-bf16 gpt2", "ppo-once-hot-bf16 gpt2"]
CASES = [
    pytest.param(each, name, marks=pytest.mark.xdist_group(each))
    for each in SHARED
    for name in IN_HALF + ([] if "gemini" in each else IN_FP32)
]


@pytest.fixture(scope="module")
def on_the_cpu(case, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("cpu"), {name: case(name) for name in IN_FP32 + IN_HALF}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        ranks.launch(folder, 1, cases)
    return folder


@pytest.fixture(scope="module")
def on_gpus(case, tmp_path_factory):
    """Gives the folder of a strategy's results. Each has a launch of its own, so that its failure spares the others."""

    @functools.cache
    def launched(strategy, gpus):
        folder, names = tmp_path_factory.mktemp("cuda"), [p.values[1] for p in CASES if p.values[0] == strategy]
        with contextlib.suppress(subprocess.CalledProcessError):  # The results that it did not reach fail to open.
            ranks.launch(
                folder, gpus, {name: (case(name)[0], case(name)[1] | {"strategy": strategy}) for name in names}
            )
        return folder

    return launched


@pytest.mark.parametrize(("each", "name"), CASES)
@pytest.mark.parametrize(
    "gpus", [1, pytest.param(2, marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs"))]
)
def test_gpus_give_the_cpus_result(on_gpus, on_the_cpu, gpus, each, name):
    compare = assert_same_result if name in IN_FP32 else assert_same_within_rounding
    compare(Artifact.open(on_gpus(each, gpus) / name), Artifact.open(on_the_cpu / name))


@pytest.mark.parametrize(
    ("name", "each"),
    [
        ("sft-lora-recomputed-bf16 llama", "fsdp"),
        ("sft-bf16 gemma3_text", "colossalai_zero2"),
        ("reward-fp16 gpt2", "ddp"),
        ("ppo-once-hot-bf16 llama", "ddp"),
        ("moe-bf16 mixtral", "ddp"),
    ],
)
def test_fused_kernels_give_the_unfused_result(case, tmp_path, name, each):
    stage, values = case(name)
    cases = {str(fused): (stage, values | {"strategy": each, "use_kernels": fused}) for fused in (True, False)}
    ranks.launch(tmp_path, 1, cases)
    assert_same_within_rounding(*(Artifact.open(tmp_path / key) for key in cases))


@pytest.mark.parametrize(
    "values", [{}, {"gradient_checkpointing": True}, {"lora_rank": 8}, {"precision": "fp32"}], ids=str
)
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_a_pass_of_the_default_size_fits_in_memory_and_uses_it(tmp_path, architecture, values):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 32000}
    sizes |= {"num_attention_heads": 8, "max_position_embeddings": 512}
    sizes |= {"moe_intermediate_size": 512, "head_dim": 64} if architecture == "qwen3_moe" else {}
    model = tiny.build(tmp_path / "model", architecture, **sizes)
    rows = [{"messages": tiny.turns(str(index), "cat " * 400)} for index in range(64)]
    data, allowed = tiny.write_rows(tmp_path / "rows.jsonl", rows), 3e9
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    values = {"precision": "bf16", "cuda_mem_frac": allowed / torch.cuda.mem_get_info()[1], **values}
    try:
        run("sft", tmp_path / "out", model=model, data=data, heldout_fraction=0, batch_size=64, max_steps=2, **values)
    finally:
        strategy(cuda_mem_frac=1)
    assert torch.cuda.max_memory_allocated() > allowed / 3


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
