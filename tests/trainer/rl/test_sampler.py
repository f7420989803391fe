import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import GenerationConfig

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.rl.sampler import _STEPS_BETWEEN_READS, Sampler, draw
from tests import oracle, tiny
from tests.stages import loose_settings, opened, strategy

PROMPTS = [[11, 12, 13, 14, 15, 16, 17], [20], [30, 31, 32], [40, 41], [50, 51, 52, 53], [60, 61, 62]]
STOPS = list(range(70, 90))  # Many, so that replies end at different times.


def sampler(folder, stop_ids=STOPS, **values):
    values = {"max_new_tokens": 12, **values}
    return Sampler(LanguageModel.load(opened(folder)), stop_ids, loose_settings(**values), strategy(**values))


@pytest.mark.invariant(number=20)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "opt", "qwen3", "granitemoe", "bloom", "gemma2", "mamba"])
def test_cached_decoding_gives_the_probabilities_of_a_full_pass(tiny_model, architecture):
    replies = sampler(tiny_model(architecture), temperature=0.6, micro_batch_tokens=16).sample(PROMPTS * 2, (0,))
    assert len({len(reply.ids) for reply in replies}) > 2
    plain = oracle.causal(tiny_model(architecture))
    for prompt, reply in zip(PROMPTS * 2, replies, strict=True):
        table = torch.distributions.Categorical(
            logits=oracle.logits(plain, prompt + reply.ids)[len(prompt) - 1 : -1] / 0.6
        )
        assert reply.logprobs == pytest.approx(table.log_prob(torch.tensor(reply.ids)).tolist(), abs=1e-4)
        assert reply.entropies == pytest.approx(table.entropy().tolist(), abs=1e-4)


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
    assert rows == [sum(len(reply.ids) > done for reply in replies) for done in range(12)]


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
