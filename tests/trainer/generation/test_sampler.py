import operator

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import GenerationConfig

from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.generation import decoding
from kfp_rlhf.trainer.generation.decoding import PackedDecoder
from kfp_rlhf.trainer.generation.sampler import _STEPS_BETWEEN_READS, Sampler, draw
from kfp_rlhf.trainer.generation.shared_kv_cache import SharedKvCache
from kfp_rlhf.trainer.models import attention, kernels
from kfp_rlhf.trainer.models.attention import PACKED_MODEL_TYPES
from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import oracle, tiny
from tests.stages import loose_settings, opened, strategy

PROMPTS = [[11, 12, 13, 14, 15, 16, 17], [20], [30, 31, 32], [40, 41], [50, 51, 52, 53], [60, 61, 62]]
STOPS = list(range(70, 90))  # Many, so that replies end at different times.


def sampler(folder, stop_ids=STOPS, **values):
    values = {"max_new_tokens": 12, **values}
    return Sampler(LanguageModel.load(opened(folder)), stop_ids, loose_settings(**values), strategy(**values))


def gaps_to_a_full_pass(folder, prompts, replies, temperature):
    """Of each token's log-probability and entropy."""
    plain, gaps = oracle.causal(folder), []
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = oracle.logits(plain, prompt + reply.ids)[len(prompt) - 1 : -1].detach()
        table = torch.distributions.Categorical(logits=logits / temperature)
        gaps.append(torch.tensor(reply.logprobs) - table.log_prob(torch.tensor(reply.ids)))
        gaps.append(torch.tensor(reply.entropies) - table.entropy())
    return torch.cat(gaps).abs().numpy()


def assert_probabilities_of_a_full_pass(folder, prompts, replies, temperature=0.6):
    assert gaps_to_a_full_pass(folder, prompts, replies, temperature).max() <= 1e-4


@pytest.mark.invariant(number=20)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "opt", "qwen3", "granitemoe", "bloom", "gemma2", "mamba"])
def test_cached_decoding_gives_the_probabilities_of_a_full_pass(tiny_model, architecture):
    replies = sampler(tiny_model(architecture), temperature=0.6, micro_batch_tokens=16).sample(PROMPTS * 2, (0,))
    assert len({len(reply.ids) for reply in replies}) > 2
    assert_probabilities_of_a_full_pass(tiny_model(architecture), PROMPTS * 2, replies)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Returns a function that gives the CPU fixed shapes, with this in the place of the CUDA graph."""

    def arrange(runner=lambda: operator.call, flash=False):
        monkeypatch.setattr(decoding, "_has_fixed_shapes", lambda device: True)
        monkeypatch.setattr(decoding, "CudaGraphStep", runner)
        monkeypatch.setitem(_STEPS_BETWEEN_READS, "cpu", 5)
        monkeypatch.setattr(LanguageModel, "has_flash_attention", flash)
        monkeypatch.setattr(attention, "varlen_attn", oracle.varlen_attention)

    return arrange


@pytest.mark.invariant(number=20)
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "unshared"])
@pytest.mark.parametrize("way", ["as on a CPU", "with fixed shapes", "with fixed shapes and FlashAttention"])
@pytest.mark.parametrize(
    "architecture", ["gpt2", "opt", "llama", "mixtral", "gemma3_text", "gemma2", "gemma4_text", "gpt_oss"]
)
def test_rows_that_start_at_different_times_have_those_probabilities_too(
    tiny_model, monkeypatch, as_on_a_gpu, architecture, way, shared
):
    monkeypatch.setattr(decoding, "are_in_groups", lambda prompts: shared)
    if "fixed shapes" in way:
        as_on_a_gpu(flash="FlashAttention" in way)
    replies = sampler(tiny_model(architecture), temperature=0.6, sampler_batch_size=5).sample(PROMPTS * 3, (0,))
    assert len({len(reply.ids) for reply in replies}) > 2
    assert_probabilities_of_a_full_pass(tiny_model(architecture), PROMPTS * 3, replies)


@pytest.mark.invariant(number=20)
@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("size", [1, 3, 7, 24])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma3_text"])
def test_groups_that_share_their_prompts_cache_have_those_probabilities(
    tiny_model, monkeypatch, as_on_a_gpu, architecture, size, fixed_shapes
):
    if fixed_shapes:
        as_on_a_gpu(flash=True)
    caches, prompts = [], [prompt for prompt in PROMPTS for _ in range(4)]
    monkeypatch.setattr(decoding, "SharedKvCache", lambda *given: caches.append(SharedKvCache(*given)) or caches[-1])
    drawing = sampler(
        tiny_model(architecture), [70, 71, 72], temperature=0.6, sampler_batch_size=size, max_new_tokens=24
    )
    assert_probabilities_of_a_full_pass(tiny_model(architecture), prompts, drawing.sample(prompts, (0,)))
    [cache] = caches
    assert {layer.shape[1:3] for layer in cache.prompts.values()} == {(min(size, 6), 7)}
    assert {layer.shape[1:3] for layer in cache.replies.values()} == {(size, 24)}


class Recording:
    """Like a CUDA graph, it notes the operators of one step, and then repeats only those, on the same tensors."""

    def __init__(self):
        self.calls, self.graph = 0, None

    def __call__(self, step):
        self.calls += 1
        if self.calls == 1:
            return step()
        self.graph = self.graph or make_fx(lambda: step())()
        return self.graph()


@pytest.mark.invariant(number=20)
@pytest.mark.parametrize("copies", [1, 3], ids=["unshared", "shared"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_one_recorded_step_serves_a_whole_rollout(tiny_model, as_on_a_gpu, architecture, copies):
    as_on_a_gpu(lambda: recording)
    recording, prompts = Recording(), PROMPTS * copies
    replies = sampler(tiny_model(architecture), temperature=0.6, sampler_batch_size=4).sample(prompts, (0,))
    assert recording.calls > 12
    assert_probabilities_of_a_full_pass(tiny_model(architecture), prompts, replies)


@pytest.mark.slow
@pytest.mark.invariant(number=20)
def test_a_step_with_fixed_shapes_is_compiled_once(tiny_model, as_on_a_gpu):
    graphs = []

    def counting(step):
        logits = step()
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"] - before)
        return logits

    as_on_a_gpu(lambda: counting)
    torch.compiler.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    drawing = sampler(tiny_model("llama"), temperature=0.6, sampler_batch_size=18)
    kernels.fuse(drawing.model)
    replies = drawing.sample(PROMPTS * 3, (0,))
    assert len({len(reply.ids) for reply in replies}) > 2
    assert 0 < graphs[0] == graphs[-1]
    assert_probabilities_of_a_full_pass(tiny_model("llama"), PROMPTS * 3, replies)


def test_entropies_are_not_rounded_to_the_type_that_is_computed_in(tiny_model):
    drawing = sampler(tiny_model("llama"), precision="bf16")
    drawing.strategy.frozen(drawing.model)
    entropies = torch.tensor([entropy for reply in drawing.sample(PROMPTS, (0,)) for entropy in reply.entropies])
    assert (entropies != entropies.bfloat16()).float().mean() > 0.9


@pytest.mark.gpu
@pytest.mark.invariant(number=20)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15)])
@pytest.mark.parametrize(
    ("architecture", "shared"),
    [
        *((each, True) for each in [*sorted(PACKED_MODEL_TYPES), "bloom"]),
        ("llama", False),
        ("gemma3_text", False),
        ("gpt_oss", False),
    ],
)
def test_on_a_gpu_steps_are_replayed_and_give_those_probabilities(
    tiny_model, monkeypatch, architecture, shared, precision, tolerance
):
    monkeypatch.setattr(decoding, "are_in_groups", lambda prompts: shared)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    drawing = sampler(tiny_model(architecture), precision=precision, sampler_batch_size=5, max_new_tokens=40)
    model = drawing.strategy.frozen(drawing.model)
    replies = drawing.sample(PROMPTS * 3, (0,))
    if experts_in(model) and precision == "bf16":  # Rounding sends a few tokens to other experts.
        assert np.median(gaps_to_a_full_pass(tiny_model(architecture), PROMPTS * 3, replies, 0.7)) < 0.02
    else:
        assert gaps_to_a_full_pass(tiny_model(architecture), PROMPTS * 3, replies, 0.7).max() < tolerance
    assert replays or experts_in(model) or not model.packed  # Some experts' kernels wait for the GPU.


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_is_not_recorded(tmp_path):
    folder = tiny.build(tmp_path, "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    drawing = sampler(folder, temperature=0.6)
    drawing.strategy.frozen(drawing.model)
    assert_probabilities_of_a_full_pass(folder, PROMPTS, drawing.sample(PROMPTS, (0,)))


@pytest.mark.invariant(number=20)
def test_tokens_follow_the_whole_distribution_whatever_the_generation_config_says(tmp_path):
    folder = tiny.build(tmp_path, "llama")
    GenerationConfig(do_sample=True, top_k=2, top_p=0.3, temperature=0.1, repetition_penalty=5.0).save_pretrained(
        folder
    )
    replies = sampler(folder, temperature=1.5, max_new_tokens=1, sampler_batch_size=2000).sample([[11]] * 6000, (0,))
    expected = (oracle.logits(oracle.causal(folder), [11])[-1].double() / 1.5).softmax(-1).detach().numpy() * 6000
    assert chisquare(np.bincount([reply.ids[0] for reply in replies], minlength=len(expected)), expected).pvalue > 0.001


@pytest.mark.invariant(number=20)
def test_a_draw_is_exact_and_never_lands_on_an_impossible_token():
    probabilities = torch.tensor([0.5, 0.0, 0.25, 0.01, 0.0, 0.0, 0.24])
    counts = torch.bincount(draw(probabilities.expand(20_000, 7), [np.random.default_rng(0)] * 20_000))
    assert len(counts) == 7
    assert counts[[1, 4, 5]].tolist() == [0, 0, 0]
    assert chisquare(counts[[0, 2, 3, 6]], [10_000, 5000, 200, 4800]).pvalue > 0.001


@pytest.mark.invariant(number=20)
def test_a_temperature_of_zero_is_refused():
    with pytest.raises(InputError, match="'temperature' is 0, but it should be greater than 0"):
        loose_settings(temperature=0)


@pytest.mark.invariant(number=21)
def test_any_stop_token_ends_a_reply_and_a_finished_reply_leaves_the_batch(base):
    drawing, rows = sampler(base), []
    drawing.model.model.get_output_embeddings().register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    replies = drawing.sample(PROMPTS * 4, (0,))

    for reply in replies:
        assert not set(reply.ids[:-1]) & set(STOPS)
        assert reply.stopped == (reply.ids[-1] in STOPS)
        assert reply.stopped or len(reply.ids) == 12
    assert len({reply.ids[-1] for reply in replies if reply.stopped}) > 1
    assert not all(reply.stopped for reply in replies)
    assert rows == [len(PROMPTS), *(sum(len(reply.ids) > done for reply in replies) for done in range(1, 12))]


@pytest.mark.invariant(number=21)
def test_a_finished_reply_gives_its_row_to_a_waiting_prompt(base, monkeypatch):
    rows, advance = [], PackedDecoder.advance
    monkeypatch.setattr(PackedDecoder, "advance", lambda self, new: rows.append(len(new)) or advance(self, new))
    prompts = [[11, 20 + index] for index in range(30)]
    lengths = [len(reply.ids) for reply in sampler(base, sampler_batch_size=4).sample(prompts, (0,))]

    ends = [0] * 4  # The step at which each row is free again, if it takes the next prompt at once.
    for length in lengths:
        ends[ends.index(min(ends))] += length
    assert sum(rows) == sum(lengths) - len(lengths)
    assert len(rows) < max(ends) < sum(max(lengths[start : start + 4]) for start in range(0, 30, 4))


@pytest.mark.parametrize("size", [3, 8])
def test_a_group_reads_its_prompt_once_even_if_it_does_not_start_together(base, size):
    drawing, read = sampler(base, stop_ids=range(70, 130), sampler_batch_size=size), []
    embeddings = drawing.model.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: read.append(ids[0][0].tolist()))
    replies = drawing.sample([PROMPTS[0]] * 8, (0,))
    assert read.count(PROMPTS[0]) == 1
    apart = sampler(base, stop_ids=range(70, 130), sampler_batch_size=1).sample([PROMPTS[0]] * 8, (0,))
    assert [reply.ids for reply in replies] == [reply.ids for reply in apart]
    assert len({len(reply.ids) for reply in replies}) > 1
    assert_probabilities_of_a_full_pass(base, [PROMPTS[0]] * 8, replies, temperature=0.7)


@pytest.mark.invariant(number=21)
def test_the_stop_tokens_are_the_templates_the_tokenizers_and_the_generation_configs(tmp_path):
    folder = tiny.build(tmp_path, "llama")
    GenerationConfig(eos_token_id=[2, 5]).save_pretrained(folder)
    pretrained = opened(folder)
    assert pretrained.tokenizer.convert_ids_to_tokens(pretrained.renderer.stop_ids) == ["<|end|>", "</s>", "<|unused|>"]


@pytest.mark.invariant(number=29)
def test_a_reply_comes_from_the_seed_and_not_from_its_batch(base):
    def sample(seed, **values):
        return [reply.ids for reply in sampler(base, **values).sample([*PROMPTS, PROMPTS[0]], seed)]

    together = sample((1, 2))
    assert together == sample((1, 2), sampler_batch_size=1) == sample((1, 2), sampler_batch_size=3)
    assert together != sample((1, 3))
    assert together[0] != together[-1]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_reading_tokens_seldom_as_on_a_gpu_gives_the_same_replies(tiny_model, monkeypatch, architecture):
    each_step = sampler(tiny_model(architecture)).sample(PROMPTS * 2, (0,))
    monkeypatch.setitem(_STEPS_BETWEEN_READS, "cpu", 5)
    seldom = sampler(tiny_model(architecture)).sample(PROMPTS * 2, (0,))
    assert len({len(reply.ids) for reply in seldom}) > 2
    for one, other in zip(seldom, each_step, strict=True):
        assert (one.ids, one.stopped) == (other.ids, other.stopped)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-5)


@pytest.mark.invariant(number=20)
@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_ids_that_the_tokenizer_lacks_are_neither_sampled_nor_counted_in_training(tmp_path, architecture):
    known = len(tiny.byte_tokenizer())
    folder = tiny.build(tmp_path, architecture, tiny.byte_tokenizer(), vocab_size=4 * known)
    writer, plain = sampler(folder, stop_ids=[]), oracle.causal(folder)
    for prompt, reply in zip(PROMPTS, writer.sample(PROMPTS, (0,), 0.6), strict=True):
        assert max(reply.ids) < known
        table = (oracle.logits(plain, prompt + reply.ids)[len(prompt) - 1 : -1, :known] / 0.6).log_softmax(-1)
        expected = pytest.approx(table[range(len(table)), reply.ids].tolist(), abs=1e-4)
        assert reply.logprobs == expected
        assert writer.model(pack([Example.of(prompt, reply.ids)]), 0.6).logprobs.tolist() == expected
