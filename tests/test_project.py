"""The shape of the project: its layers, its wheel, and what its docs promise."""

import configparser
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
LAYERS = ["trainer", "components", "pipelines"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("--help", {"torch", "kfp", "kubernetes", "boto3", "pyarrow", "pydantic"}),
        ("sft --help", {"torch", "kfp", "kubernetes", "boto3", "pyarrow"}),
        ("compile smoke --output a.yaml", {"torch", "transformers"}),
        ("prepare --prompts builtin://smoke/preferences.jsonl --output out", {"torch", "transformers"}),
    ],
)
def test_light_commands_import_nothing_heavy(tmp_path, command, unwanted):
    program = "import sys; from kfp_rlhf.pipelines.cli import main; assert main() == 0; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, *command.split()], cwd=tmp_path, text=True)
    assert unwanted & set(output.splitlines()[-1].split()) == set()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in (*LAYERS, "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if name in LAYERS else shutil.copy)(ROOT / name, folder / name)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=folder, check=True, capture_output=True
    )
    with zipfile.ZipFile(next(folder.glob("dist/*.whl"))) as archive:
        yield archive


@pytest.mark.slow
def test_the_wheel_holds_every_module_recipe_and_data_file(wheel):
    files = {path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.is_file() and path.suffix != ".pyc"}
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {f"kfp_rlhf/{path.relative_to(ROOT)}" for path in files}


@pytest.mark.slow
def test_smoke_runs_from_the_wheel_and_a_second_run_has_nothing_to_do(wheel, tmp_path):
    site = tmp_path / "lib" / "python3.11" / "site-packages"
    wheel.extractall(site)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "capture_output": True, "text": True}
    where = subprocess.run([sys.executable, "-c", "import kfp_rlhf.trainer as t; print(t.__file__)"], **options)
    assert where.stdout.startswith(str(site))

    command = [sys.executable, "-m", "kfp_rlhf.pipelines", "run", "smoke", "--root", "python3"]
    first = subprocess.run(command, **options)
    assert first.returncode == 0, first.stderr
    assert all(re.match(r"\d\d:\d\d:\d\d ", line) for line in first.stderr.splitlines()), first.stderr
    assert re.search(r"Before \(baseline\).*\nmoe .*Outcome: promoted as version 1\nModel: ", first.stdout, re.DOTALL)

    second = json.loads(subprocess.run([*command, "--json"], **options).stdout)
    assert second["outcome"] == "unchanged"
    assert [stage["reused"] for stage in second["stages"].values()] == [True] * 7
    assert (Path(second["model"]) / "model.safetensors").is_file()
    assert "Expert 3" in Path(second["report"]).read_text()


def test_every_locked_package_installs_on_the_oldest_python_that_the_project_accepts():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    oldest = setup["options"]["python_requires"].removeprefix(">=")
    names = re.findall(r"^(\S+)==", (ROOT / "images" / "requirements" / "trainer.txt").read_text(), re.MULTILINE)
    needs = {name: importlib.metadata.metadata(name).get("Requires-Python", "") for name in names}
    assert {name: need for name, need in needs.items() if oldest not in SpecifierSet(need)} == {}


def test_the_built_in_data_is_what_its_script_writes(tmp_path):
    spec = importlib.util.spec_from_file_location("make", ROOT / "examples" / "make_builtin_data.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    script.write(tmp_path)
    written, committed = (
        {p.relative_to(f): p.read_text() for p in f.rglob("*.jsonl")} for f in (tmp_path, script.FOLDER)
    )
    assert written == committed


def test_every_invariant_in_the_docs_has_a_test():
    listed = set(re.findall(r"^\| (\d+) \|", (ROOT / "tests" / "README.md").read_text(), re.MULTILINE))
    marks = {
        n
        for path in (ROOT / "tests").rglob("*.py")
        for n in re.findall(r"mark\.invariant\(number=(\d+)\)", path.read_text())
    }
    assert listed == marks >= {str(number) for number in range(1, 38)}
