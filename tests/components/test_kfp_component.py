import json
import sys
from pathlib import Path

import pytest
from kfp import components, dsl, local

from kfp_rlhf import components as ours
from kfp_rlhf.trainer.store.artifact import Artifact


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You may be attemping")
def test_components_work_in_a_users_own_pipeline_from_python_and_from_yaml(tmp_path):
    sft = components.load_component_from_file(str(Path(ours.__file__).parent / "yaml" / "sft.yaml"))
    root, token = str(tmp_path / "python3.11"), "<python3 $(HOME) \"q\" 'r'>= a"

    @dsl.pipeline
    def mine() -> str:
        data = ours.prepare(root=root, instructions=["builtin://smoke/instructions.jsonl"]).outputs["Output"]
        settings = json.dumps({"max_steps": 1, "seed": 2**31 + 1, "added_tokens": [token]})
        return sft(root=root, model="builtin://tiny-llama", data=data, settings=settings).outputs["Output"]

    local.init(local.SubprocessRunner(use_venv=False), str(tmp_path / "kfp"), workspace_root=str(tmp_path / "work"))
    artifact = Artifact.open(mine().output)
    assert sys.executable not in artifact.uri
    assert artifact.uri == f"{root}/sft/{artifact.manifest.fingerprint}"
    assert (artifact.manifest.settings["seed"], artifact.manifest.settings["added_tokens"]) == (2**31 + 1, [token])

    [shown] = tmp_path.glob("kfp/*/sft/executor_output.json")
    [metrics] = json.loads(shown.read_text())["artifacts"]["metrics"]["artifacts"]
    assert metrics["metadata"]["heldout_loss"] == artifact.metrics["heldout_loss"]
    assert "held-out loss" in (shown.parent / "summary").read_text()


def test_a_step_on_the_launchers_image_says_that_it_cannot_train_there(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("kfp_rlhf.components.steps.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        ours.sft.python_func(root=str(tmp_path), model="model", data="data", metrics=None, summary=None)
    assert "give `launcher`" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "required", "optional"),
    [
        ("prepare", "root", "instructions preferences prompts settings"),
        ("sft", "root model data", "settings"),
        ("reward", "root model data", "settings"),
        ("reward_gate", "reward_model", "settings"),
        ("ppo", "root model reward_model data", "critic_model settings"),
        ("moe", "root model data", "settings"),
        ("evaluate", "root model baseline judge data", "base settings"),
        ("promote", "root evaluation", "other_evaluation"),
    ],
)
def test_a_component_has_the_inputs_that_users_pipelines_give_it(name, required, optional):
    inputs = getattr(ours, name).component_spec.inputs
    expected = dict.fromkeys(required.split(), False) | dict.fromkeys([*optional.split(), "run", "step"], True)
    assert {key: each.optional for key, each in inputs.items()} == expected
