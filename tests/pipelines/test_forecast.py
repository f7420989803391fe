"""What `rlhf check` says that a run would do, against what the run then does. `benchmarks/forecast.py` has the rest."""

import json
import math

import pytest

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.store import Run
from tests import tiny
from tests.graphs import GraphRun


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """A root that has had one run of SFT and DPO."""
    folder = tmp_path_factory.mktemp("forecast")
    data = {"instructions": tiny.write_rows(folder / "chats.jsonl", tiny.conversations(50))}
    data["preferences"] = tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(30))
    sections = {"sft": {"epochs": 2}, "dpo": {"batch_size": 8}}
    (folder / "a.yaml").write_text(json.dumps({"model": str(tiny_model("llama")), "data": data} | sections))
    GraphRun(Recipe.load(str(folder / "a.yaml")).on("local"), str(folder / "root"), "first", folder).run()
    return folder


@pytest.fixture
def check(rlhf, trained):
    def steps(*overrides, root="root"):
        options = ["--root", trained / root, "--json", *(f"--set={each}" for each in overrides)]
        return {each["step"]: each for each in rlhf("check", trained / "a.yaml", *options).json["steps"]}

    return steps


def test_the_steps_and_tokens_of_a_first_run_are_known_before_it_and_its_time_is_not(check, trained):
    forecasts, stages = check(root="empty"), Run.of(str(trained / "root"), "first").result().stages
    for name in ("sft", "dpo"):
        steps = Artifact.open(stages[name].uri).rows("steps.jsonl")
        assert (forecasts[name]["steps"], forecasts[name]["seconds"]) == (len(steps), None)
        assert forecasts[name]["tokens"] == pytest.approx(sum(step["tokens"] for step in steps), rel=0.1)
    assert forecasts["sft"]["why"] == "the root has no earlier output of it"
    assert not list((trained / "empty").rglob("*.*"))


def test_each_step_is_reused_or_says_what_has_changed(check):
    assert [each["reused"] for each in check().values()] == [True] * 3
    assert [each["why"] for each in check("dpo.beta=0.2").values()] == [None, None, "beta was 0.1"]
    whys = [each["why"] for each in check("sft.epochs=3").values()]
    assert whys == [None, "epochs was 2", "it reads sft, which may give something new"]


def test_new_preferences_alone_leave_sft_reused(check, tmp_path):
    forecasts = check(f"data.preferences={tiny.write_rows(tmp_path / 'more.jsonl', tiny.pairs(40))}")
    assert [each["why"] for each in forecasts.values()] == [
        "preferences has other content",
        None,
        "data has other content",
    ]


def test_the_time_of_the_steps_is_scaled_and_holds_only_for_the_same_hardware(check, trained):
    run = Run.of(str(trained / "root"), "first")
    record = run.records()["sft"]
    in_steps = sum(step["seconds"] for step in Artifact.open(record.uri).rows("steps.jsonl"))
    expected = record.seconds + 9999 * in_steps
    assert check("sft.epochs=20000")["sft"]["seconds"] == pytest.approx(expected, rel=0.1)
    assert check("sft.epochs=3", "sft.nproc=2")["sft"]["seconds"] is None
    assert check("sft.lora_rank=2")["sft"]["seconds"] is None


def test_only_the_time_that_an_evaluation_spent_on_replies_is_scaled(rlhf, tiny_model, tmp_path):
    judge = "import time\ntime.sleep(1)\ndef score(prompt, reply):\n    time.sleep(0.1)\n    return len(reply)\n"
    (tmp_path / "judge.py").write_text(judge)
    recipe = {"model": str(tiny_model("llama")), "prepare": {"heldout_fraction": 0.8}, "sft": {}, "promote": False}
    recipe["data"] = {"instructions": tiny.write_rows(tmp_path / "chats.jsonl", tiny.conversations(200))}
    recipe["evaluate"] = {"judge": "judge.py:score", "max_prompts": 1, "max_new_tokens": 4}
    (tmp_path / "a.yaml").write_text(json.dumps(recipe))
    GraphRun(Recipe.load(str(tmp_path / "a.yaml")).on("local"), str(tmp_path / "root"), "first", tmp_path).run()
    record = Run.of(str(tmp_path / "root"), "first").records()["evaluate"]
    replying = Artifact.open(record.uri).metrics["replying"]["seconds"]
    assert 0.1 <= replying <= record.seconds - 1  # The judge's scoring counts, and its loading does not.

    options = "--root", tmp_path / "root", "--json", "--set=evaluate.max_prompts=100"
    estimate = rlhf("check", tmp_path / "a.yaml", *options).json["steps"][-1]["seconds"]
    assert estimate == math.ceil(record.seconds + 99 * replying)


def test_an_evaluation_needs_the_memory_of_a_larger_model_in_production(rlhf, tiny_model, tmp_path):
    (tmp_path / "judge.py").write_text("def score(prompt, reply):\n    return 0\n")
    recipe = {"model": str(tiny_model("llama")), "prepare": {"heldout_fraction": 0.8}, "sft": {"max_steps": 1}}
    recipe["data"] = {"instructions": tiny.write_rows(tmp_path / "chats.jsonl", tiny.conversations(60))}
    recipe["evaluate"] = {"judge": "judge.py:score", "max_new_tokens": 2}
    (path := tmp_path / "a.yaml").write_text(json.dumps(recipe))
    mixture = Recipe.load(str(path), ["moe={num_experts: 8, max_steps: 1}"])
    GraphRun(mixture.on("local"), str(tmp_path / "root"), "first", tmp_path).run()
    assert rlhf("approve", "--root", tmp_path / "root", "--overrule", "A test").code == 0

    def memory(root, *overrides):
        return rlhf("check", path, "--root", tmp_path / root, "--json", *overrides).json["steps"][-1]["memory"]

    assert memory("empty") < memory("root") == memory("empty", "--set=moe={num_experts: 8}")


def test_activations_grow_with_the_batch_and_shrink_with_a_smaller_pass(check):
    options = (["sft.batch_size=2"], ["sft.batch_size=40"], ["sft.batch_size=40", "sft.micro_batch_tokens=100"])
    small, large, cut = (check(*each)["sft"]["memory"] for each in options)
    assert max(small, cut) < large
