"""The stage that CONTRIBUTING.md shows, added as one file to a copy of the source."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.runs import last_finished
from tests import toy_stage
from tests.argo import Controller

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
RECIPE = toy_stage.SECTIONS | {"data": {"prompts": "prompts.jsonl"}, "cluster": {"launcher": "local"}}
THROUGH_KFP = """
from kfp import components, local
from kfp_rlhf.components import words

assert {"root", "data", "settings"} <= words.component_spec.inputs.keys()
local.init(local.SubprocessRunner(use_venv=False))
components.load_component_from_file("kfp.yaml")()
"""


@pytest.fixture(autouse=True)
def _with_the_stage(tmp_path, monkeypatch):
    for package in ("trainer", "components", "pipelines"):
        shutil.copytree(ROOT / package, tmp_path / "site" / "kfp_rlhf" / package)
    (tmp_path / "site/kfp_rlhf/trainer/config/stages/words.py").write_text(toy_stage.SOURCE)
    (tmp_path / "prompts.jsonl").write_text(toy_stage.PROMPTS)
    (tmp_path / "toy.yaml").write_text(yaml.safe_dump(RECIPE))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)


def rlhf(command):
    return subprocess.check_output([sys.executable, "-m", "kfp_rlhf.pipelines", *command.split()], text=True)


def assert_reported():
    result = last_finished(locate("root"))
    assert (result.outcome, list(result.stages)) == ("finished", ["prepare", "words"])
    assert toy_stage.REPORTED.search(Path(result.report).read_text())


def test_it_has_a_command():
    assert re.search(r"words +Count the words in the prompts", rlhf("--help"))
    result = json.loads(rlhf("words --data prompts.jsonl --heldout-fraction 0 --min-length 5 --output out --json"))
    assert result["metrics"]["words"] == 1


def test_a_recipe_runs_it():
    assert "3 words" in rlhf("run toy.yaml --root root")
    assert_reported()


def test_it_runs_through_kfp():
    rlhf("compile toy.yaml --root root --output kfp.yaml")
    subprocess.run([sys.executable, "-c", THROUGH_KFP], check=True)
    assert_reported()


def test_it_runs_through_argo(tmp_path):
    rlhf("compile toy.yaml --root root --target argo --output argo.yaml")
    workflow = {"metadata": {"name": "toy", "uid": "1"}, "spec": yaml.safe_load(Path("argo.yaml").read_text())["spec"]}
    assert Controller(workflow, tmp_path / "pods").run() == "finished"
    assert_reported()


def test_it_is_in_the_reference_page_and_the_schema():
    Path("components").mkdir()
    subprocess.run([sys.executable, "-m", "kfp_rlhf.pipelines.generated"], check=True)
    assert "| `min_length` | `1` | Shorter words are not counted. |" in Path("docs/settings.md").read_text()
    assert (
        "min_length"
        in json.loads(Path("pipelines/recipe.schema.json").read_text())["properties"]["words"]["properties"]
    )
