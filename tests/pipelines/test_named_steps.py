"""A recipe that runs stages twice, from its first step to its report."""

import json
from pathlib import Path

import pytest

from kfp_rlhf.trainer import Artifact
from tests import tiny

JUDGE = """
def likes_cat(prompt, reply):
    return {"cat": 2, "good": 1}.get(reply, 0)

def fears_cat(prompt, reply):
    return {"cat": -1, "good": 1}.get(reply, 0)
"""


@pytest.mark.slow
def test_of_several_candidates_the_best_that_passes_every_evaluation_is_promoted(rlhf, tiny_model, tmp_path):
    def rows(reply):
        return str(
            tiny.write_rows(tmp_path / reply, [{"prompt": f"{n} hello", "completion": reply} for n in range(99)])
        )

    (tmp_path / "judge.py").write_text(JUDGE)
    sft = {"stage": "sft", "lr": 1e-2, "max_steps": 25, "precision": "fp32"}
    evaluate = {"stage": "evaluate", "max_new_tokens": 3, "temperature": 0.2, "precision": "fp32"}
    evaluate["max_sameness_rise"] = None  # Each model has one reply.
    recipe = {
        "model": str(tiny_model("gpt2")),
        "data": {"instructions": rows("good")},
        "prepare": {"heldout_fraction": 0.4},
        "edits": {"stage": "prepare", "instructions": rows("cat"), "heldout_fraction": 0.4},
        "sft": sft,
        "polish": sft | {"model": "sft", "data": "edits"},
        "evaluate": evaluate | {"judge": "judge.py:likes_cat"},
        "safety": evaluate | {"judge": "judge.py:fears_cat"},
    }
    (tmp_path / "two.yaml").write_text(json.dumps(recipe))

    def run(*options, root="root"):
        return rlhf("run", tmp_path / "two.yaml", "--root", tmp_path / root, "--json", *options).json

    assert "polish keeps this in each process" in rlhf("check", tmp_path / "two.yaml", "--root", tmp_path / "root").out
    result = run()
    made = {name: Artifact.open(stage["uri"]) for name, stage in result["stages"].items()}
    passed = {name: each.metrics["passed"] for name, each in made.items() if "passed" in each.metrics}
    assert passed == {"evaluate": True, "safety": False, "evaluate_sft": True, "safety_sft": True}
    assert (result["outcome"], result["model"]) == ("promoted", f"{made['sft'].uri}/model")
    assert (made["polish"].input("model").uri, made["polish"].input("data").uri) == (made["sft"].uri, made["edits"].uri)
    report = Path(result["report"]).read_text()
    assert [words for words in ("SFT loss (polish)", "Data (edits)", "<td>polish</td>") if words not in report] == []
    assert run()["outcome"] == "unchanged"

    without_safety = run("--set=safety=false", root="other")
    assert without_safety["model"] == without_safety["stages"]["polish"]["uri"] + "/model"
