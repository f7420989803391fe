import random

import pytest
import torch
from transformers import AutoTokenizer

from kfp_rlhf.trainer.errors import InputError
from tests import oracle, tiny
from tests.stages import assert_same_weights, curve, model_of, opened, run

ROWS = tiny.conversations(16)


@pytest.fixture
def ppo(tmp_path, reward_model):
    def train(model, name="out", **values):
        defaults = {"rollout_size": 8, "batch_size": 4, "max_new_tokens": 6, "lr": 1e-3, "max_steps": 3}
        data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
        inputs = {"model": model, "reward_model": reward_model(model).uri, "data": data, "heldout_fraction": 0}
        return run("ppo", tmp_path / name, **inputs | defaults | values)

    return train


@pytest.mark.invariant(number=19)
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom"])
def test_the_first_kl_is_0_and_each_iterations_first_ratio_is_1(tiny_model, ppo, architecture, lora_rank):
    trained = ppo(tiny_model(architecture), lora_rank=lora_rank, gradient_checkpointing=True, lr=1e-2)
    first, *later = curve(trained, "kl")
    assert abs(first) < 1e-4 < min(map(abs, later))
    assert max(curve(trained, "ratio_gap")) < 1e-4


@pytest.mark.invariant(number=19)
def test_in_bf16_the_gap_is_small_and_logged(base, ppo):
    gaps = curve(ppo(base, precision="bf16"), "ratio_gap")
    assert max(gaps) < 0.02


@pytest.mark.invariant(number=19)
def test_no_role_has_dropout(base, ppo, monkeypatch):
    real, rates = torch.nn.functional.dropout, []

    def spy(tensor, p=0.5, training=True, inplace=False):
        rates.append(p * training)
        return real(tensor, p, training, inplace)

    monkeypatch.setattr(torch.nn.functional, "dropout", spy)
    monkeypatch.setattr(torch, "manual_seed", lambda seed, real=torch.manual_seed: real(random.getrandbits(32)))
    assert_same_weights(ppo(base, "one"), ppo(base, "other"), tolerance=0)
    assert not any(rates)


def test_every_step_has_the_documented_figures(tiny_model, ppo):
    trained = ppo(tiny_model("llama"), kl_target=1e-3, kl_horizon=8)
    common = {"step", "loss", "lr", "grad_norm", "tokens", "seconds"}
    own = {"reward", "kl", "clip_fraction", "entropy", "stop_rate", "response_length"}
    assert all(common | own <= step.keys() for step in trained.rows("steps.jsonl"))
    assert curve(trained, "kl_coef")[:2] == pytest.approx([0.05, 0.04])  # The first KL is 0, far below the target.


@pytest.mark.parametrize(("temperature", "warnings"), [(1e-6, 1), (0.7, 0)])
def test_a_policy_that_never_varies_its_reply_is_pointed_out_once(tiny_model, ppo, capfd, temperature, warnings):
    ppo(tiny_model("llama"), temperature=temperature, max_steps=2)
    assert capfd.readouterr().err.count("The policy tries only one reply") == warnings


@pytest.mark.invariant(number=30)
def test_a_pretraining_mix_of_0_is_plain_ppo_and_reads_no_instructions(base, ppo, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["messages"][:-1]} for row in ROWS])
    plain, faint = ppo(base, "plain", data=prompts, ptx_coef=0), ppo(base, "faint", ptx_coef=1e-30)
    assert_same_weights(plain, faint, tolerance=1e-6)
    assert "ptx_loss" not in plain.rows("steps.jsonl")[0]
    with pytest.raises(InputError, match="instructions"):
        ppo(base, "lacking", data=prompts, ptx_coef=1)


def test_the_pretraining_mix_adds_the_language_model_loss(base, ppo):
    whole = {"rollout_size": 16, "batch_size": 16, "ppo_epochs": 1}
    mixed, plain = ppo(base, ptx_coef=2, **whole), ppo(base, "plain", **whole)
    examples = [opened(base).renderer.example(row["messages"], "last") for row in ROWS]
    before, with_mix, without = (
        oracle.mean_loss(oracle.causal(folder), examples).item() for folder in (base, model_of(mixed), model_of(plain))
    )
    assert curve(mixed, "ptx_loss")[0] == pytest.approx(before, abs=1e-4)
    assert curve(mixed)[0] == pytest.approx(curve(plain)[0] + 2 * before, abs=1e-4)
    assert with_mix < without - 0.05


@pytest.mark.slow
@pytest.mark.invariant(number=31)
def test_a_true_measure_that_the_reward_model_never_sees_improves(base, tmp_path):
    """People like replies about animals. The reward model sees only comparisons, never the count of animal words."""
    draw, animals = random.Random(0), {"cat", "dog"}

    def truth(text):
        return sum(word in animals for word in text.split())

    def replies():
        return sorted((tiny.sentence(draw, 4, 4) for _ in range(2)), key=truth)

    logs = [{"prompt": f"{n}", "completion": tiny.sentence(draw, 4, 4)} for n in range(300)]
    judged = [(n, *replies()) for n in range(800)]
    votes = [{"prompt": f"{n}", "chosen": good, "rejected": bad} for n, bad, good in judged if truth(good) > truth(bad)]
    sources = {"instructions": logs, "preferences": votes}
    data = run("prepare", tmp_path / "data", **{k: tiny.write_rows(tmp_path / k, v) for k, v in sources.items()}).uri
    tuned = run("sft", tmp_path / "sft", model=base, data=data, lr=1e-2, epochs=5)
    judge = run("reward", tmp_path / "reward", model=tuned.uri, data=data, lr=2e-3, epochs=4).uri
    options = {"lr": 1e-3, "max_steps": 20, "max_new_tokens": 10, "temperature": 1, "batch_size": 32}
    aligned = run("ppo", tmp_path / "ppo", model=tuned.uri, reward_model=judge, data=data, **options)

    def measure(artifact):
        tokenizer = AutoTokenizer.from_pretrained(model_of(artifact))
        prompt = tokenizer.apply_chat_template(tiny.turns("999"), add_generation_prompt=True, return_tensors="pt")
        torch.manual_seed(0)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 10, "num_return_sequences": 200}
        samples = oracle.causal(model_of(artifact)).generate(**prompt, **sampling)[:, prompt["input_ids"].shape[1] :]
        return sum(map(truth, tokenizer.batch_decode(samples, skip_special_tokens=True))) / 200

    assert measure(aligned) > measure(tuned) + 1
