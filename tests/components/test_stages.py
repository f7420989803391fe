import json
import sys
from pathlib import Path

import pytest
from kfp import components, dsl, local

from kfp_rlhf.components import stages
from kfp_rlhf.components.summary import markdown
from kfp_rlhf.trainer.store.artifact import Artifact


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You may be attemping")
def test_components_work_in_a_users_own_pipeline_from_python_and_from_yaml(tmp_path):
    sft = components.load_component_from_file(str(Path(stages.__file__).parent / "yaml" / "sft.yaml"))
    root, token = str(tmp_path / "python3.11"), "<python3 $(HOME) \"q\" 'r'>= a"

    @dsl.pipeline
    def mine() -> str:
        data = stages.prepare(root=root, instructions=["builtin://smoke/instructions.jsonl"]).outputs["Output"]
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
    monkeypatch.setattr("kfp_rlhf.components.step.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        stages.sft.python_func(str(tmp_path), "model", "data", metrics=None, summary=None)
    assert "give `launcher`" in capfd.readouterr().err


def test_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    text = "![x](http://a) <b>*c*</b> | `d` &amp;"
    [paragraph] = [token for token in MarkdownIt().parse(markdown(f"{text}\n# e")) if token.type == "inline"]
    assert [(token.type, token.content) for token in paragraph.children] == [("text", f"{text} # e")]
