"""A root holds one line of models. The models here have no weights, since nothing loads them."""

import json
import shutil
from pathlib import Path

import pytest

from kfp_rlhf.components.release.promotion import promote
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.run.roots import default_root_of, note_file
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import InputEntry
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import Plan, Result, Run
from tests import artifacts, tiny

EXAMPLE = "builtin://smoke/instructions.jsonl"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "own.jsonl", [{"prompt": "a", "completion": "b"}])
    (tmp_path / "judge.py").write_text("score = lambda prompt, reply: 0")


def recipe(name, data="own.jsonl", **more):
    values = {"model": "builtin://tiny-llama", "data": {"instructions": data}, "sft": {}}
    Path(f"{name}.yaml").write_text(json.dumps(values | {"evaluate": {"judge": "judge.py:score"}} | more))
    return Recipe.load(f"{name}.yaml")


def promoted(recipe, root=None):
    """What a run of the recipe leaves when it promotes."""
    root = locate(root or default_root_of(recipe))
    before = Registry(root).production
    name = f"{recipe.name}-{before.version if before else 0}"
    run = Run.of(root.uri, name)
    run.begin(Plan(recipe=recipe.name, steps=[]))
    data = InputEntry(uri=recipe.data["instructions"][0], content="sha256:")
    model = artifacts.model(root.uri, name, config={"model_type": "llama", "num_hidden_layers": 1}, data=data)
    judged = artifacts.evaluation(root.uri, model, Artifact.open(before.artifact) if before else artifacts.BASE)
    entry = promote(root, [judged], run).entry
    run.end(root, Result(name=recipe.name, run=name, outcome="promoted"))
    return entry


def as_the_first_release_wrote(root):
    for file in (*Path(root).glob("registry/**/*.json"), *Path(root).glob("runs/*/plan.json")):
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "recipe"}))


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("example", ["smoke", "desk"])  # `rlhf init` writes one that runs as it is.
def test_after_an_example_the_users_model_has_a_line_of_its_own(rlhf, example, released):
    toy = promoted(recipe(example, EXAMPLE))
    if released:
        as_the_first_release_wrote("artifacts")
    assert [each["model"] for each in rlhf("history", "--json").json] == [toy.model]

    own = promoted(recipe("desk"))
    assert (own.version, own.model) == (1, f"{Path.cwd()}/artifacts-desk/sft/desk-0/model")
    assert [each["model"] for each in rlhf("history", "--json").json] == [own.model]
    assert rlhf("rollback", "--json").json["model"] == "org/base"
    assert default_root_of(recipe(example, EXAMPLE)) == "artifacts"
    assert rlhf("rollback", "--to", 1).code == 0
    assert promoted(recipe("desk")).version == 4
    assert rlhf("rollback", "--json").json["model"] == own.model
    assert default_root_of(recipe(example, EXAMPLE)) == "artifacts"


def test_an_example_that_comes_later_leaves_the_users_root_alone(rlhf):
    own = promoted(recipe("desk"))
    assert "/artifacts-smoke/" in promoted(recipe("smoke", EXAMPLE)).model
    shutil.copytree("artifacts", "artifacts-backup")
    assert [each["model"] for each in rlhf("history", "--json").json] == [own.model]


def test_the_example_is_not_served_while_the_users_recipe_has_promoted_nothing(rlhf):
    promoted(recipe("smoke", EXAMPLE))
    Run.of(default_root_of(recipe("desk")), "1").begin(Plan(recipe="desk", steps=[]))
    assert "Nothing has been promoted in" in rlhf("generate", "--model", "production", "hello").err


def test_with_two_recipes_of_the_users_a_command_must_name_the_root(rlhf):
    promoted(recipe("desk")), promoted(recipe("sales"))
    ended = rlhf("rollback")
    assert (ended.code, "artifacts, artifacts-sales. Say which with --root" in ended.err) == (2, True)


@pytest.mark.parametrize("released", [False, True])
def test_a_root_that_is_named_takes_only_its_own_recipe_and_those_that_promote_nothing(rlhf, released):
    promoted(recipe("desk"), "made")
    if released:
        as_the_first_release_wrote("made")
    shutil.move("made", "shared")
    recipe("sales"), recipe("trial", promote=False)
    ended = rlhf("check", "sales.yaml", "--root", "shared")
    assert (ended.code, "serves a model of the recipe desk, and this recipe is sales" in ended.err) == (2, True)
    for allowed in (["desk.yaml"], ["trial.yaml"], ["sales.yaml", "--set", "name=desk"]):
        assert rlhf("check", *allowed, "--root", "shared").code == 0


def test_a_rollback_does_not_cross_into_another_recipes_models_unless_it_is_told_to(rlhf):
    toy, _ = promoted(recipe("smoke", EXAMPLE), "mixed"), promoted(recipe("desk"), "mixed")
    as_the_first_release_wrote("mixed")
    assert "version 1, is of the recipe smoke" in rlhf("rollback", "--root", "mixed").err
    assert rlhf("rollback", "--root", "mixed", "--to", 1, "--json").json["model"] == toy.model
    as_the_first_release_wrote("mixed")
    assert Registry(locate("mixed")).recipe() == "smoke"


def test_the_readmes_steps_with_the_template_run_first_as_it_is(rlhf):
    promoted(recipe("smoke", EXAMPLE))
    template = promoted(recipe("desk", EXAMPLE))
    assert [each["model"] for each in rlhf("history", "--json").json] == [template.model]
    own = promoted(recipe("desk"))
    assert (own.version, "/artifacts-desk.2/" in own.model) == (1, True)
    assert [each["model"] for each in rlhf("history", "--json").json] == [own.model]
    assert promoted(recipe("desk")).version == 2


def test_in_a_named_root_a_rollback_does_not_go_from_the_users_model_to_the_example(rlhf):
    promoted(recipe("desk", EXAMPLE), "named"), promoted(recipe("desk"), "named")
    assert "version 1, was trained only on built-in example data" in rlhf("rollback", "--root", "named").err


def test_a_root_is_its_recipes_before_the_first_promotion():
    Run.of("artifacts", "1").end(locate("artifacts"), Result(name="desk", run="1", outcome="rejected"))
    assert [default_root_of(recipe(name)) for name in ("smoke", "desk")] == ["artifacts-smoke", "artifacts"]


def test_two_files_of_one_name_are_two_recipes_and_a_moved_one_is_not():
    desk, files = recipe("desk"), [Path("desk.yaml"), Path("other/desk.yaml")]
    promoted(desk)
    note_file("artifacts", files[0])
    files[1].parent.mkdir()
    shutil.copy(*files)
    assert [default_root_of(desk, file) for file in files] == ["artifacts", "artifacts-desk"]
    files[0].unlink()
    assert default_root_of(desk, files[1]) == "artifacts"
