"""The recipes' JSON Schema, and `rlhf init`."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe.file import BUILT_IN
from kfp_rlhf.pipelines.recipe.schema import SCHEMA
from kfp_rlhf.trainer import InputError
from tests.manual import pages

VALIDATOR = Draft7Validator(json.loads(SCHEMA.read_text()))
START = {"model": "org/model", "data": {"instructions": "a.jsonl", "preferences": "b.jsonl"}, "sft": {}, "reward": {}}


class Editor(yaml.SafeLoader):
    """Editors read YAML 1.2, in which 1e-4 is a number."""


Editor.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-?\d+$"), list("0123456789"))


def faults(text):
    return [error.message for error in VALIDATOR.iter_errors(yaml.load(text, Editor))]


def written(part, folder):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(START | yaml.load(part, Editor)))
    return folder / "recipe.yaml"


def test_it_is_a_schema_whose_patterns_javascript_can_read():
    Draft7Validator.check_schema(VALIDATOR.schema)
    assert not re.search(r"\(\?[a-zP]|\\\\[AZ]", SCHEMA.read_text())


def test_every_recipe_of_the_package_the_examples_and_the_manual_is_valid():
    texts = [path.read_text() for folder in (BUILT_IN, pages.EXAMPLES) for path in folder.glob("*.yaml")]
    texts += [block for page in pages.PAGES for block in pages.blocks(page, "yaml")]
    assert len(texts) > 12
    assert [fault for text in texts for fault in faults(text)] == []


@pytest.mark.parametrize(
    "part",
    [
        "{ppo: null, moe: false, evaluate: true, promote: false, reward_gate: false}",
        "ppo: {model: production, critic_model: null, lr: 1e-5, max_steps: null}",
        "prepare: {columns: {prompt: Frage, ignore: [label, image]}, sheets: 2024}",
        "prepare: {columns: [prompt=Frage], sheets: [a, 2024]}",
        "cluster: {cpu: 4, memory: 32Gi, image_pull_secrets: one, env: {A: 1}, tolerations: [{operator: Exists}]}",
        "cluster: {cpu: 500m, image_pull_secrets: [one, two], env: '{A: b}'}",
        "sft: {added_tokens: ['<Human>= Human'], nodes: 2}",
    ],
)
def test_each_way_to_write_a_value_is_valid(part, tmp_path):
    path = written(part, tmp_path)
    assert Recipe.load(str(path)).steps
    assert faults(path.read_text()) == []


@pytest.mark.parametrize(
    "part",
    [
        "stf: {}",
        "name: Help Desk",
        "model: [a, b]",
        "data: chats.jsonl",
        "data: {preference: a.jsonl}",
        "sft: [lr]",
        "sft: {learning_rate: 1e-4}",
        "sft: {lr: 0}",
        "sft: {lr: fast}",
        "sft: {epochs: 1.5}",
        "sft: {epochs: true}",
        "sft: {strategy: zero3}",
        "sft: {kl_coef: 0.1}",
        "sft: {output: out}",
        "sft: {added_tokens: ['<Human>']}",
        "sft: {launcher_image: a}",
        "prepare: {gpus: 1}",
        "moe: {ep_size: 0}",
        "reward_gate: {min_accuracy: 60}",
        "promote: {min_win_rate: 0.6}",
        "cluster: {memory: 32GB}",
        "cluster: {env: [A=b]}",
        "cluster: {volumes: {mountPath: /data}}",
        "notify: {webhook: hooks.example.com}",
    ],
)
def test_a_typical_mistake_is_refused_by_the_schema_as_by_the_command(part, tmp_path):
    path = written(part, tmp_path)
    with pytest.raises(InputError):
        Recipe.load(str(path))
    assert len(faults(path.read_text())) == 1


def test_init_writes_a_recipe_that_passes_its_check_and_names_the_schema(rlhf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert rlhf("init")[:2] == (0, "recipe.yaml\n")
    text = Path("recipe.yaml").read_text()
    assert text.startswith(f"# yaml-language-server: $schema={SCHEMA.as_uri()}\n")
    assert faults(text) == []
    checked = rlhf("check", "recipe.yaml", "--set=model=builtin://tiny-llama")
    assert checked.code == 0, checked.err
    assert "the steps prepare, sft, reward, reward_gate, ppo, evaluate, promote." in checked.out


def test_the_settings_that_init_comments_out_are_valid(rlhf, tmp_path):
    path = tmp_path / "new folder" / "Help Desk.yaml"
    assert rlhf("init", path).code == 0
    text, count = re.subn(r"^( *)# (?= *[a-z_0-9]+:\s)", r"\1", path.read_text(), flags=re.MULTILINE)
    path.write_text(text)
    recipe = Recipe.load(str(path))
    assert (count > 15, recipe.name, recipe.cluster["gpus"], faults(text)) == (True, "help-desk", 1, [])


@pytest.mark.parametrize(
    ("name", "reason"),
    [("mine", "exists already"), ("link", "exists already"), (".", "is a folder"), ("mine/a.yaml", "Cannot write")],
)
def test_init_overwrites_nothing(rlhf, tmp_path, name, reason):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "link").symlink_to("absent")
    code, _, message = rlhf("init", tmp_path / name)
    assert (code, reason in message) == (2, True)
    assert ((tmp_path / "mine").read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)
