"""What is there only for speed gives what the plain way does."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.data.batch import Segment
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models import attention, kernels, softmax
from kfp_rlhf.trainer.models.eager_attention import AttentionOptions
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.softmax import fused_softmax_statistics, softmax_statistics
from kfp_rlhf.trainer.parallel import World
from tests import families, oracle, tiny
from tests.stages import assert_same_result, curve, opened, run, strategy

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_softmax_in_place_has_autograds_values_and_gradients(temperature):
    torch.manual_seed(0)
    logits = (3 * torch.randn(5, 11, dtype=torch.float64) - 1000).requires_grad_()
    targets, upstream = torch.tensor([0, 3, 3, 10, 7]), torch.randn(3, 5, dtype=torch.float64)
    table = (logits / temperature).log_softmax(-1)
    expected = torch.stack([table[range(5), targets], table.mean(-1), (logits / temperature).logsumexp(-1)])
    ours = softmax_statistics(logits.clone(), targets, temperature)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(each, logits, upstream) for each in (ours, expected)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), CUDA])
def test_the_fused_softmax_has_autograds_values_and_gradients(device, dtype, tolerance):
    torch.manual_seed(0)
    logits = (3 * torch.randn(5, 1100, device=device)).to(dtype).requires_grad_()
    shift, upstream = torch.full((5, 1), -100, device=device, dtype=dtype), torch.randn(3, 5, device=device)
    targets = torch.tensor([0, 3, 3, 1099, 7], device=device)
    exact = (logits.double() + shift) / 0.7
    table = exact.log_softmax(-1)
    expected = torch.stack([table[range(5), targets], table.mean(-1), exact.logsumexp(-1)]).float()
    ours = fused_softmax_statistics(logits, shift, targets, 0.7)
    assert_close(ours, expected, atol=1e-4, rtol=0)
    assert_close(*(torch.autograd.grad(each, logits, upstream) for each in (ours, expected)), atol=1e-6, rtol=tolerance)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_variable_length_attention_sees_what_each_segment_does(monkeypatch, device, window):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.05)
    if device == "cpu":
        monkeypatch.setattr(attention, "varlen_attn", oracle.varlen_attention)
    segments = [Segment(0, 2, None), Segment(2, 1, 0), Segment(3, 1, 1), Segment(4, 5, 1), Segment(9, 3, None)]
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 12, 16, device=device, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]
    ways = attention.VarlenAttention(segments, torch.device(device)), attention.SegmentAttention(segments)
    outputs = [attend(None, *inputs, AttentionOptions(0.3, window)) for attend in ways]
    assert_close(*outputs, atol=tolerance, rtol=tolerance)
    gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in outputs)
    assert_close(*gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_fused_kernels_do_not_change_the_result(tiny_model, tmp_path, device):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.conversations(9))
    values = {"model": tiny_model("llama"), "data": data, "heldout_fraction": 0, "batch_size": 3, "lr": 1e-3}
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    fused = run("sft", tmp_path / "fused", use_kernels=True, **values)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    assert_same_result(fused, run("sft", tmp_path / "plain", **values))


@pytest.mark.slow
def test_a_fused_mixture_in_bf16_has_the_same_losses_and_warns_of_nothing(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.conversations(6))
    values = {"model": tiny_model("mixtral"), "data": data, "heldout_fraction": 0, "batch_size": 3, "precision": "bf16"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    command = [sys.executable, "-m", "kfp_rlhf.pipelines", "moe", *flags, "--use-kernels", f"--output={tmp_path}/fused"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "Warning" in ended.stderr) == (0, False), ended.stderr
    fused, plain = Artifact.open(str(tmp_path / "fused")), run("moe", tmp_path / "plain", **values)
    assert curve(fused) == pytest.approx(curve(plain), abs=0.02)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
@pytest.mark.parametrize(("shapes", "built_again"), [(20, 0), (100, 1)])
def test_the_kernels_of_old_shapes_are_let_go(shapes, built_again):
    """A convolution stands for a bf16 product: it uses the same cache of oneDNN, and runs on any processor."""
    program = f"""
from kfp_rlhf.trainer.stages import tune_host_memory
tune_host_memory()
import torch
for width in [*range(8, 8 + {shapes}), 8]:
    torch.mkldnn_convolution(torch.ones(1, 1, 1, width), torch.ones(1, 1, 1, 1), None, [0, 0], [1, 1], [1, 1], 1)
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    said = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert said.count("create:cache_miss,cpu,convolution") == shapes + built_again


@pytest.fixture
def graphs(monkeypatch):
    """What the compiler traces. Each graph then runs as it is."""
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    monkeypatch.setattr(softmax, "_compiled", lambda: softmax._reductions)
    return graphs


@pytest.mark.slow
def test_a_mixture_that_recomputes_its_blocks_is_fused_too(six_steps, tmp_path, graphs):
    values = six_steps("moe") | {"gradient_checkpointing": True}
    fused = run("moe", tmp_path / "fused", use_kernels=True, **values)
    assert graphs
    assert_same_result(fused, run("moe", tmp_path / "plain", **values))


@pytest.mark.parametrize("stage", ["sft", "reward", pytest.param("ppo", marks=pytest.mark.slow)])
def test_by_default_only_a_run_that_is_long_enough_is_fused(six_steps, tmp_path, monkeypatch, stage):
    compiled, model = [], LanguageModel.load(opened(six_steps(stage)["model"]))
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    monkeypatch.setattr(softmax, "_compiled", lambda: softmax._reductions)

    def fuses(name, **values):
        compiled.clear()
        return run(stage, tmp_path / name, **six_steps(stage) | {"save_interval": 0} | values), len(compiled) >= len(
            model.blocks()
        )

    short, fused = fuses("short")
    assert not fused
    # Half as much again as those two epochs take. PPO has two models, and counts each token three times.
    flops = 6 * sum(weight.numel() for weight in model.parameters()) * sum(curve(short, "tokens"))
    monkeypatch.setitem(kernels._FLOPS_TO_REPAY, "cpu", flops * (9 if stage == "ppo" else 1.5))
    assert not fuses("still short")[1]
    assert fuses("long", epochs=4)[1]
    assert not fuses("turned off", epochs=4, use_kernels=False)[1]
    monkeypatch.setenv("CXX", "absent++")
    assert not fuses("no compiler", epochs=4)[1]


def test_use_kernels_without_a_compiler_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(InputError, match=r"needs a compiler, and there is no absent\+\+"):
        strategy(use_kernels=True)


def test_ranks_get_about_equal_numbers_of_tokens():
    lengths = [10, 90, 20, 30, 15, 15]
    assert [World(rank, 2, torch.device("cpu")).share(lengths) for rank in (0, 1)] == [[1], [3, 2, 4, 5, 0]]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("shapes", [8, 2])
def test_attention_in_bf16_on_a_cpu_does_not_round_its_high_scores(monkeypatch, shapes, window):
    monkeypatch.setattr(attention, "_MOST_PRODUCT_SHAPES", shapes)
    monkeypatch.setattr(attention, "_LEAST_PRODUCT_SCORES", 0)
    monkeypatch.setattr(attention, "varlen_attn", oracle.varlen_attention)
    torch.manual_seed(0)
    segments = [Segment(0, 20, None), Segment(20, 30, 0), Segment(50, 1, 0), Segment(51, 39, None)]
    # The scores are near 100, where bf16 has steps of 0.5.
    given = [(torch.randn(1, heads, 90, 16) + mean).bfloat16() for heads, mean in ((4, 5), (2, 5), (2, 0))]
    given[1] = (5 + (given[1].float() - 5) / 4).bfloat16()
    upstream = torch.randn(1, 4, 90, 16)

    def with_gradients(attend, dtype):
        inputs = [each.to(dtype).detach().requires_grad_() for each in given]
        output = attend(None, *inputs, AttentionOptions(None, window)).double()
        return output, *torch.autograd.grad(output, inputs[1:], upstream.double())

    found = with_gradients(attention.SegmentAttention(segments), torch.bfloat16)
    exact = with_gradients(attention.VarlenAttention(segments, torch.device("cpu")), torch.float64)
    for own, right in zip(found, exact, strict=True):
        assert (own - right).norm() < 0.01 * right.norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_blocks_with_shared_keys_or_sinks_are_fused_with_the_same_result(tmp_path, graphs, family):
    model = families.build(tmp_path / "model", family, **tiny.SHARED_KV if family == "gemma4" else {})
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.conversations(6))
    values = {"model": model, "data": data, "heldout_fraction": 0, "batch_size": 3, "gradient_checkpointing": True}
    fused = run("sft", tmp_path / "fused", use_kernels=True, **values)
    assert graphs
    assert_same_result(fused, run("sft", tmp_path / "plain", **values))
