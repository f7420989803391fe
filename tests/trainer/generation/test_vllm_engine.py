"""The engine alone, against tests/vllm_stand_in. Expected values come from plain transformers."""

import json
import os
import statistics
import sys
from pathlib import Path

import pytest
import torch
from transformers import Gemma3Config, GenerationConfig

from kfp_rlhf.trainer.errors import InputError, NotFinite, RlhfError
from kfp_rlhf.trainer.generation.engine import start_engine
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel import strategy_for
from tests import oracle, tiny
from tests.stages import loose_settings, opened

pytestmark = pytest.mark.usefixtures("vllm_stand_in")

PROMPTS = [[5, 9, 11], [7], [8, 12, 13, 14, 15], [9, 9]]


def engine_of(folder, stop_ids=(), **values):
    settings = loose_settings(**{"rollout_engine": "vllm", "max_new_tokens": 5} | values)
    pretrained, strategy = opened(folder), strategy_for(settings)
    engine_for = start_engine(pretrained, settings, strategy)
    return engine_for(strategy.frozen(LanguageModel.load(pretrained)), stop_ids)


def rollout(engine, prompts, seed, without=None):
    engine.update_weights(pair for pair in engine.model.model.state_dict().items() if pair[0] != without)
    return engine.sample(prompts, seed)


def expected(model, prompt, reply, temperature):
    mask = [False] * len(prompt) + [True] * len(reply.ids)
    return pytest.approx(oracle.logprobs(model, prompt + reply.ids, mask, temperature).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "architecture", ["gpt2", "gpt_neox", "opt", "llama", "bloom", "gemma2", "mixtral", "qwen3_moe", "granitemoe"]
)
def test_vllm_gets_every_tensor_as_the_models_files_have_it(tiny_model, architecture):
    replies, plain = (
        rollout(engine_of(tiny_model(architecture)), PROMPTS, (0,)),
        oracle.causal(tiny_model(architecture)),
    )
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert reply.engine_logprobs == expected(plain, prompt, reply, 0.7)


@pytest.mark.invariant(number=20)
def test_vllm_samples_no_id_that_the_tokenizer_lacks(tmp_path):
    known = len(tiny.byte_tokenizer())
    replies = rollout(engine_of(tiny.build(tmp_path, "gpt2", vocab_size=4 * known)), PROMPTS, (0,))
    for reply in replies:
        assert max(reply.ids) < known
        assert reply.engine_logprobs == pytest.approx(reply.logprobs, abs=1e-4)


def test_projections_that_the_files_have_fused_reach_vllm_fused(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, "hrm_text", {"head_dim": 8, "H_cycles": 1, "L_cycles": 1})
    engine = engine_of(tiny.build(tmp_path, "hrm_text"))
    assert any("gqkv_proj" in name for name in oracle.weights(tmp_path))
    [reply] = rollout(engine, PROMPTS[:1], (0,))
    assert reply.engine_logprobs == expected(oracle.causal(tmp_path), PROMPTS[0], reply, 0.7)


@pytest.mark.invariant(number=20)
def test_replies_and_their_entropy_follow_the_tempered_softmax_whatever_the_generation_config_says(tmp_path):
    folder = tiny.build(tmp_path, "llama")
    GenerationConfig(do_sample=True, top_k=2, temperature=0.1, max_new_tokens=1).save_pretrained(folder)
    replies = rollout(engine_of(folder, temperature=0.25, max_new_tokens=1), [PROMPTS[0]] * 1000, (0,))
    assert sys.modules["vllm"].started == [["config.json"]]

    exact = torch.distributions.Categorical(logits=oracle.logits(oracle.causal(folder), PROMPTS[0])[-1].detach() / 0.25)
    shares = torch.tensor([reply.ids[0] for reply in replies]).bincount(minlength=len(exact.probs)) / len(replies)
    assert ((shares - exact.probs).abs() < 4 * (exact.probs / len(replies)).sqrt() + 2e-3).all()
    estimates = [reply.entropies[0] for reply in replies]
    error = statistics.stdev(estimates) / len(estimates) ** 0.5
    assert abs(statistics.fmean(estimates) - exact.entropy()) < 3 * error < 0.1 * exact.entropy()


@pytest.mark.invariant(number=21)
def test_only_our_stop_ids_end_a_reply_and_the_stop_token_stays(tmp_path):
    stop_ids = list(range(70, 90))
    replies = rollout(engine_of(tiny.build(tmp_path, "llama"), stop_ids, temperature=2), PROMPTS * 40, (0,))
    assert {reply.stopped for reply in replies} == {True, False}
    assert any(2 in reply.ids[:-1] for reply in replies)  # The end token of config.json.
    for reply in replies:
        assert [token in stop_ids for token in reply.ids] == [False] * (len(reply.ids) - 1) + [reply.stopped]
        assert reply.stopped or len(reply.ids) == 5


def test_a_reply_depends_on_the_seed_the_step_and_its_index_alone(tiny_model):
    engine, same = engine_of(tiny_model("llama")), [PROMPTS[0]] * 3

    def ids(prompts, seed):
        return [tuple(reply.ids) for reply in rollout(engine, prompts, seed)]

    first = ids(same, (0, 1))
    assert len({*first, *ids(same, (0, 2)), *ids(same, (1, 1))}) == 9
    assert ids([*same[:2], PROMPTS[2]], (0, 1))[:2] == first[:2]  # The longest prompt is sent first.


@pytest.mark.invariant(number=38)
def test_each_rollout_has_the_weights_of_that_moment_and_vllm_sleeps_in_between(tiny_model):
    engine, plain = engine_of(tiny_model("llama")), oracle.causal(tiny_model("llama"))
    for _ in range(2):
        assert engine.llm.asleep == {"weights", "kv_cache"}
        [reply] = rollout(engine, PROMPTS[:1], (0,))
        assert reply.engine_logprobs == expected(plain, PROMPTS[0], reply, 0.7)
        for model in (engine.model.model, plain):
            model.lm_head.weight.data *= 1.2


@pytest.mark.invariant(number=39)
def test_a_replys_logprobs_are_the_trainers_own(tiny_model, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOGIT_SCALE", "1.25")
    [reply] = rollout(engine_of(tiny_model("gpt2"), temperature=1), PROMPTS[:1], (0,))
    plain = oracle.causal(tiny_model("gpt2"))
    assert reply.logprobs == expected(plain, PROMPTS[0], reply, 1)
    assert reply.engine_logprobs == expected(plain, PROMPTS[0], reply, 0.8)


def test_a_weight_that_vllm_did_not_load_stops_the_stage(tiny_model):
    with pytest.raises(InputError, match="too far for rounding"):
        rollout(engine_of(tiny_model("llama")), PROMPTS, (0,), without="lm_head.weight")


def test_a_weight_that_vllm_has_no_place_for_is_named(tiny_model):
    engine = engine_of(tiny_model("llama"))
    engine.model.model.register_buffer("unheard_of", torch.ones(1))
    with pytest.raises(InputError, match=r"vLLM could not load the model's weights.*unheard_of"):
        rollout(engine, PROMPTS, (0,))


def test_rounding_in_bf16_does_not_stop_the_stage_at_the_lowest_temperature(base):
    replies = rollout(engine_of(base, precision="bf16", temperature=0.01), PROMPTS * 4, (0,))
    assert any(reply.logprobs != reply.engine_logprobs for reply in replies)


def test_logits_that_are_not_finite_are_reported_as_that(tiny_model, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOGIT_SCALE", "nan")
    with pytest.raises(NotFinite):
        rollout(engine_of(tiny_model("llama")), PROMPTS, (0,))


def test_a_reply_that_vllm_gave_up_on_is_not_taken_for_a_short_one(tiny_model, monkeypatch):
    engine = engine_of(tiny_model("llama"))
    complete = engine.llm._complete

    def abort(*arguments):
        completion = complete(*arguments)
        completion.finish_reason = "abort"
        return completion

    monkeypatch.setattr(engine.llm, "_complete", abort)
    with pytest.raises(RlhfError, match="gave up on a reply, with the reason 'abort'"):
        rollout(engine, PROMPTS, (0,))


def test_vllm_reports_no_usage_logs_to_standard_error_and_leaves_the_process_as_it_was(tiny_model, request):
    os.environ["VLLM_NO_USAGE_STATS"] = "0"
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    engine_of(tiny_model("llama"))
    seen = sys.modules["vllm"].ENVIRONMENT_AT_IMPORT
    assert (seen["VLLM_NO_USAGE_STATS"], seen["VLLM_LOGGING_STREAM"]) == ("1", "ext://sys.stderr")
    assert (torch.get_num_threads(), {"RANK", "LOCAL_RANK"} & os.environ.keys()) == (2, set())


def test_a_checkpoint_of_a_bare_body_is_given_as_a_language_model(tmp_path):
    config = Path(tiny.build(tmp_path, "gpt2")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["GPT2Model"]}))
    assert engine_of(tmp_path).llm.config.architectures == ["GPT2LMHeadModel"]


def test_a_second_start_in_one_process_is_refused_in_words(tiny_model):
    first = engine_of(tiny_model("llama"))
    with pytest.raises(InputError, match=r"vLLM could not start.*once in a process"):
        engine_of(tiny_model("llama"))
    assert len(rollout(first, PROMPTS, (0,))) == len(PROMPTS)


@pytest.mark.parametrize("platform", [{"device_type": "cuda"}, {"is_sleep_mode_available": lambda: False}])
def test_no_gpu_is_refused(tiny_model, monkeypatch, platform):
    """A CUDA build whose GPU is hidden from torch, and a build for the CPU."""
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, *platform.copy().popitem())
    with pytest.raises(InputError, match="vLLM needs a GPU"):
        engine_of(tiny_model("llama"))


def test_models_that_vllm_is_not_given_are_refused_before_it_starts(tiny_model):
    settings = loose_settings(rollout_engine="vllm")
    own_code, multimodal = opened(tiny_model("llama")), opened(tiny_model("llama"))
    own_code.config.auto_map = {"AutoModelForCausalLM": "own.Model"}
    multimodal.config = Gemma3Config()
    cases = {"vLLM has no OpenMoe": opened(tiny_model("openmoe")), "its own code": own_code, "multimodal": multimodal}
    for message, pretrained in cases.items():
        with pytest.raises(InputError, match=f"{message}.*Leave rollout_engine out"):
            start_engine(pretrained, settings, strategy_for(settings))
    assert sys.modules["vllm"].started == []
