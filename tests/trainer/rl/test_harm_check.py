"""PPO leaves a policy alone where it has nothing to learn, and only there."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.rl.harm_check import HarmCheck
from tests import oracle, ranks, tiny
from tests.meddling import meddling
from tests.stages import assert_same_result, assert_same_weights, model_of, run

pytestmark = [pytest.mark.slow, pytest.mark.invariant(number=42)]
RIGHT, WRONG = "the sun is hot", "bad"
HOT = {"temperature": 2, "lr": 0.03}


@pytest.fixture(scope="module")
def start(tiny_model, tmp_path_factory):
    """A policy that now and then gives the wrong reply, the more often the higher the temperature."""
    folder, model = tmp_path_factory.mktemp("start"), tiny_model("llama")
    logs = [{"prompt": f"{n}?", "completion": WRONG if n % 11 == 0 else RIGHT} for n in range(88)]
    votes = [{"prompt": f"{n}?", "chosen": RIGHT, "rejected": WRONG} for n in range(88)]
    logs, votes = tiny.write_rows(folder / "logs.jsonl", logs), tiny.write_rows(folder / "votes.jsonl", votes)
    policy = run("sft", folder / "sft", model=model, data=logs, lr=1e-2, max_steps=60, batch_size=44)
    judge = run("reward", folder / "reward", model=policy.uri, data=votes, lr=1e-3, max_steps=8)
    return policy, {"model": policy.uri, "reward_model": judge.uri, "data": votes, "heldout_fraction": 0}


@pytest.fixture
def settings(start):
    return start[1] | {"max_steps": 3, "rollout_size": 32, "max_new_tokens": 6, "temperature": 1, "save_interval": 1}


def share_of(reply, artifact):
    tokenizer, model = AutoTokenizer.from_pretrained(model_of(artifact)), oracle.causal(model_of(artifact))
    shares = []
    for n in range(0, 88, 3):
        prompt = tokenizer.apply_chat_template(tiny.turns(f"{n}?"), add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(tiny.turns(f"{n}?", reply))["input_ids"][:-1]
        shares.append(oracle.logprobs(model, ids, [place >= len(prompt) for place in range(len(ids))]).sum().exp())
    return torch.stack(shares).mean().item()


@pytest.mark.parametrize("values", [{"lr": 1.0}, {"lr": 1e-3, "lora_rank": 2, "ptx_coef": 0.1, "weight_decay": 0.1}])
def test_a_policy_that_never_varies_its_reply_is_left_as_it_is(start, settings, tmp_path, values):
    trained = run("ppo", tmp_path / "out", **settings | values | {"temperature": 0.01, "critic_lr": 1e-3})
    assert_same_weights(trained, start[0], tolerance=0)
    assert trained.metrics["skipped_steps"] == 3
    assert "nothing to choose between" in trained.headline


def test_so_is_one_whose_varied_replies_all_score_the_same(tiny_model, settings, tmp_path):
    policy = tiny_model("llama")
    judge = tiny.build(tmp_path / "judge", "bert", auto_class=AutoModelForSequenceClassification, num_labels=1)
    constant = {"classifier.weight": torch.zeros(1, 32), "classifier.bias": torch.ones(1)}
    save_file(oracle.weights(judge) | constant, tmp_path / "constant", {"format": "pt"})
    shutil.move(tmp_path / "constant", f"{judge}/model.safetensors")
    trained = run("ppo", tmp_path / "out", **settings | {"model": policy, "reward_model": judge, "no_stop_penalty": 0})
    assert trained.metrics["skipped_steps"] == 3
    torch.testing.assert_close(oracle.weights(model_of(trained)), oracle.weights(policy), atol=0, rtol=0)


@pytest.mark.parametrize("kl_coef", [0.05, 0])
def test_so_is_one_whose_scores_depend_only_on_the_prompt(tiny_model, settings, tmp_path, kl_coef):
    """With no attention, an encoder's score is a function of the first token, which is the prompt's."""
    policy, options = tiny_model("llama"), {"num_labels": 1, "num_hidden_layers": 0, "initializer_range": 1.0}
    judge = tiny.build(tmp_path / "judge", "bert", tiny.byte_tokenizer(), AutoModelForSequenceClassification, **options)
    values = {"model": policy, "reward_model": judge, "no_stop_penalty": 0, "lr": 1e-2, "max_steps": 2}
    trained = run("ppo", tmp_path / "out", **settings | values, kl_coef=kl_coef)
    assert trained.metrics["skipped_steps"] == 0
    torch.testing.assert_close(oracle.weights(model_of(trained)), oracle.weights(policy), atol=0, rtol=0)


def test_a_rare_bad_reply_is_unlearned_and_then_the_policy_rests(start, settings, tmp_path):
    settings |= {"lr": 1e-3, "lr_schedule": "constant", "temperature": 0.7}
    trained = run("ppo", tmp_path / "out", **settings | {"max_steps": 10})
    assert trained.metrics["unchanged_because"] is None
    assert share_of(WRONG, trained) < share_of(WRONG, start[0]) / 3 < 0.04
    assert share_of(RIGHT, trained) > share_of(RIGHT, start[0])

    last = max(step["step"] for step in trained.rows("steps.jsonl") if "skipped" not in step)
    assert last < 10
    assert_same_weights(trained, run("ppo", tmp_path / "short", **settings | {"max_steps": last}), tolerance=0)


def test_a_nearly_certain_policy_that_training_spoils_is_not_published_even_after_a_resume(start, settings, tmp_path):
    with meddling(stop_before=3):
        run("ppo", tmp_path / "out", **settings, lr=0.1)
    with meddling() as steps:
        trained = run("ppo", tmp_path / "out", **settings, lr=0.1)
    first, *_, last = trained.rows("steps.jsonl")
    assert 1 not in steps
    assert "skipped" not in first
    assert last["reward"] < first["reward"] - 0.2
    assert_same_weights(trained, start[0], tolerance=0)
    assert trained.metrics["reward"] == first["reward"]
    assert "training made it worse" in trained.headline


def test_a_high_temperature_does_not_hide_that_a_policy_is_nearly_certain(start, settings, tmp_path):
    with meddling(stop_before=3):
        run("ppo", tmp_path / "out", **settings | HOT)
    trained = run("ppo", tmp_path / "out", **settings | HOT)
    assert trained.rows("steps.jsonl")[0]["entropy"] > 0.5
    assert_same_weights(trained, start[0], tolerance=0)
    assert "training made it worse" in trained.headline


def test_the_check_leaves_a_hot_run_that_helps_exactly_as_it_is(start, settings, tmp_path, monkeypatch):
    settings |= HOT | {"lr": 1e-4}
    checked = run("ppo", tmp_path / "checked", **settings)
    assert checked.metrics["unchanged_because"] is None
    assert share_of(RIGHT, checked) > share_of(RIGHT, start[0])
    monkeypatch.setattr(HarmCheck, "begin", lambda *_: None)
    assert_same_weights(checked, run("ppo", tmp_path / "unchecked", **settings), tolerance=0)


def test_two_ranks_decide_as_one_does(start, settings, tmp_path):
    cases = {"certain": {"temperature": 0.01}, "spoiled": {"lr": 0.1, "max_steps": 1}, "mended": {"lr": 1e-4}}
    cases["hot"] = HOT
    ranks.launch(tmp_path, 2, {name: ("ppo", settings | own | {"strategy": "fsdp"}) for name, own in cases.items()})
    assert_same_result(Artifact.open(tmp_path / "mended"), run("ppo", tmp_path / "one", **settings | cases["mended"]))
    for name in ("certain", "spoiled", "hot"):
        assert_same_weights(Artifact.open(tmp_path / name), start[0], tolerance=0)
