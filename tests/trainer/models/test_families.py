"""Each family trains and exports, and plain transformers reads the export as we scored it."""

import statistics

import pytest
from transformers import AutoTokenizer

from tests import oracle, tiny
from tests.stages import model_of, opened, run

POLICIES = ["gpt2", "opt", "bloom", "llama", "qwen2", "qwen3"]
TRAINING = {"lr": 3e-3, "max_steps": 3, "batch_size": 4}


def changed(before, after):
    """The share of the weights' values that differ."""
    old, new = oracle.weights(before), oracle.weights(after)
    return statistics.fmean((old[name] != new[name]).float().mean().item() for name in new)


@pytest.mark.slow
@pytest.mark.parametrize("family", POLICIES)
def test_a_policy_learns_from_instructions_and_then_from_a_smaller_critic(tiny_model, reward_model, tmp_path, family):
    rows = tiny.conversations(10)
    files = {"instructions": rows[:8], "heldout_instructions": rows[8:]}
    data = run("prepare", tmp_path / "data", **{k: tiny.write_rows(tmp_path / k, v) for k, v in files.items()}).uri
    tuned = run("sft", tmp_path / "sft", model=tiny_model(family), data=data, train_on="all", **TRAINING)
    heldout = [opened(model_of(tuned)).renderer.example(row["messages"], "all") for row in rows[8:]]
    reloaded = oracle.mean_loss(oracle.causal(model_of(tuned)), heldout).item()
    assert tuned.metrics["heldout_loss_before"] > tuned.metrics["heldout_loss"] == pytest.approx(reloaded, abs=1e-4)

    critic = tiny.build(tmp_path / "critic", family, num_hidden_layers=1)
    models = {"model": tuned.uri, "critic_model": critic, "reward_model": reward_model(tiny_model("gpt2")).uri}
    aligned = run("ppo", tmp_path / "ppo", data=data, rollout_size=4, max_new_tokens=4, **models, **TRAINING)
    assert aligned.metrics["critic_from"] == critic
    assert changed(model_of(tuned), model_of(aligned)) > 0.5
    assert oracle.mean_loss(oracle.causal(model_of(aligned)), heldout).isfinite()


@pytest.mark.parametrize("family", [*POLICIES, "roberta", "deberta-v2"])
def test_a_reward_model_learns_and_reloads_with_the_same_margins(tiny_model, tmp_path, family):
    rows = tiny.pairs(20)
    files = {"preferences": rows[:16], "heldout_preferences": rows[16:]}
    data = run("prepare", tmp_path / "data", **{k: tiny.write_rows(tmp_path / k, v) for k, v in files.items()}).uri
    trained = run("reward", tmp_path / "out", model=tiny_model(family), data=data, lr=3e-3, max_steps=12)

    model, tokenizer = oracle.classifier(model_of(trained)), AutoTokenizer.from_pretrained(model_of(trained))

    def score(*texts):
        return oracle.score(model, tokenizer.apply_chat_template(tiny.turns(*texts))["input_ids"])

    margins = [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in rows[16:]]
    assert trained.metrics["heldout_margin"] == pytest.approx(statistics.fmean(margins), abs=1e-4)
    assert trained.rows("steps.jsonl")[-1]["loss"] < trained.rows("steps.jsonl")[0]["loss"] - 0.02
