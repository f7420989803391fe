"""Going back: to the base model, past damage, and in a root that has moved."""

import json
import shutil
from pathlib import Path

import pytest

from kfp_rlhf.components.release.promotion import promote
from kfp_rlhf.components.release.rollback import rollback
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store import Artifact, InputEntry, Registry, locate
from kfp_rlhf.trainer.store.folder import Folder
from tests.artifacts import BASE, evaluation, model
from tests.components.test_promotion import production, promote_in_turn


@pytest.fixture
def root(tmp_path):
    return str(tmp_path / "root")


def plain_folder(uri):
    locate(uri).write("config.json", b"{}")
    locate(uri).write("model.safetensors", b"weights")
    return InputEntry(uri=uri, content=ModelSource.find(uri).content)


def as_format_1(root):
    for file in Path(root, "registry").rglob("*.json"):
        entry = json.loads(file.read_text())
        file.write_text(json.dumps({key: value for key, value in entry.items() if key not in ("base", "withdrawals")}))


def entry_file(root, version):
    [file] = Path(root, "registry/history").glob(f"{version:06d}-*")
    return file


@pytest.mark.parametrize("registry", ["new", "format 1", "format 1 without the evaluation"])
@pytest.mark.parametrize("kind", ["hub", "folder", "artifact"])
def test_the_first_promotion_is_undone_to_the_base_model(root, tmp_path, rlhf, kind, registry):
    base, served, artifact = BASE, "org/base", "org/base@1"
    if kind == "folder":
        base = plain_folder(served := (artifact := str(tmp_path / "base")))
    elif kind == "artifact":
        base = model(root, "base")
        served, artifact = f"{base.uri}/model", base.uri
    first = model(root, "first", model=base)
    promote(locate(root), [judged := evaluation(root, first, base)])
    if registry != "new":
        as_format_1(root)
    if "without" in registry:
        shutil.rmtree(judged.uri)
        if kind == "artifact":  # Only the start of its line is still known.
            base, served, artifact = BASE, "org/base", "org/base@1"

    assert rlhf("rollback", "--root", root).out == f"The base model is in production again, as version 2: {served}\n"
    assert [production(root)[key] for key in ("model", "artifact", "evaluation")] == [served, artifact, None]
    assert "base model" in rlhf("history", "--root", root).out
    assert "rolled back" in promote(locate(root), [evaluation(root, first, base)]).reasons[0]
    assert promote(locate(root), [evaluation(root, model(root, "next", model=base), base)]).entry.version == 3
    assert rollback(locate(root)).entry.model == served


def test_version_zero_withdraws_every_model_and_any_can_come_back(root):
    first, _ = promote_in_turn(root, "first", "second")
    assert rollback(locate(root), to=0).entry.model == "org/base"
    assert len(Registry(locate(root)).withdrawn()) == 2
    assert rollback(locate(root), to=1).entry.artifact == first.uri


def test_a_folder_that_format_1_knew_by_fewer_files_comes_back_and_can_be_beaten(root, tmp_path):
    then = plain_folder(str(tmp_path / "base"))
    locate(then.uri).write("source.spm", b"a tokenizer")
    promote(locate(root), [evaluation(root, model(root, "first"), then)])
    rollback(locate(root))
    assert promote(locate(root), [evaluation(root, model(root, "next"), plain_folder(then.uri))]).entry


def test_a_base_folder_that_changes_while_it_is_served_can_still_be_beaten(root, tmp_path):
    base = plain_folder(str(tmp_path / "base"))
    promote(locate(root), [evaluation(root, model(root, "first"), base)])
    rollback(locate(root))
    locate(base.uri).write("generation_config.json", b"{}")
    assert promote(locate(root), [evaluation(root, model(root, "next"), plain_folder(base.uri))]).entry


@pytest.mark.parametrize("damage", [b"", b"weightz", None])
@pytest.mark.parametrize("kind", ["artifact", "folder"])
def test_damaged_weights_are_neither_promoted_nor_rolled_back_to(place, kind, damage):
    if kind == "artifact":
        old, name = model(place, "weights"), "model/weights"
        old.fetch()  # A whole copy in the cache must not stand in for the bucket's.
    else:
        old, name = plain_folder(f"{place}/plain"), "model.safetensors"
    other = locate(f"{place}/other")
    promote(locate(place), [evaluation(place, model(place, "served"), old)])
    judged = evaluation(place, old, name="of-old")
    locate(old.uri).delete([name]) if damage is None else locate(old.uri).write(name, damage)

    with pytest.raises(InputError, match="version 0 is gone or damaged"):
        rollback(locate(place))
    with pytest.raises(InputError, match="Production stays as it is"):
        promote(other, [judged])
    assert (production(place)["version"], other.names()) == (1, [])


@pytest.mark.parametrize("name", ["model/weights", "manifest.json"])
def test_a_damaged_model_in_production_can_be_rolled_back(root, name):
    first, second = promote_in_turn(root, "first", "second")
    second.location.write(name, b"")
    assert rollback(locate(root)).entry.artifact == first.uri


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_damaged_entry_blocks_nothing_and_lets_no_withdrawn_model_back(root, rlhf, version, format_1):
    first, second = promote_in_turn(root, "first", "second")
    rollback(locate(root))
    promote(locate(root), [evaluation(root, third := model(root, "third"), first)])
    if format_1:
        as_format_1(root)
    entry_file(root, version).write_text("{")

    listed = rlhf("history", "--root", root)
    assert [line.split()[0] for line in listed.out.splitlines()] == ["4", "3", "2", "1"]
    assert ("`rlhf repair`" in listed.err) == (version != 4)  # production.json has the newest.
    assert [rlhf(*command, "--root", root).code for command in (["gc"], ["lineage", "production"])] == [0, 0]
    assert "rolled back" in promote(locate(root), [evaluation(root, second, third)]).reasons[0]
    assert rlhf("rollback", "--root", root, "--json").json["artifact"] == first.uri
    assert "rolled back" in promote(locate(root), [evaluation(root, third, first)]).reasons[0]

    assert len(rlhf("repair", "--root", root, "--json").json["repaired"]) == (version != 4)
    assert [file.read_text() for file in Path(root, "damaged").rglob("*.json")] == ["{"] * (version != 4)
    assert "rolled back" in promote(locate(root), [evaluation(root, second, first)]).reasons[0]


@pytest.mark.parametrize("content", [None, b"", b'{"format_version": 1}'])
def test_without_production_json_the_history_still_counts(place, rlhf, content):
    first, second = promote_in_turn(place, "first", "second")
    rollback(locate(place))
    before, registry = production(place), locate(place) / "registry"

    def lose():
        registry.delete(["production.json"]) if content is None else registry.write("production.json", content)

    lose()
    assert [each["version"] for each in rlhf("history", "--root", place, "--json").json] == [3, 2, 1]
    assert (rlhf("repair", "--root", place).code, production(place)) == (0, before)
    lose()
    assert "rolled back" in promote(locate(place), [evaluation(place, second, first)]).reasons[0]
    assert production(place) == before
    lose()
    assert rollback(locate(place)).entry.version == production(place)["version"] == 4


def test_with_the_newest_entry_damaged_too_nothing_is_guessed(root, rlhf):
    promote_in_turn(root, "first", "second")
    rollback(locate(root))
    Path(root, "registry/production.json").unlink()
    entry_file(root, 3).write_text("")
    ended = rlhf("repair", "--root", root)
    assert (ended.code, Path(root, "registry/production.json").exists()) == (2, False)
    assert f"{entry_file(root, 3)} is damaged" in ended.err


def test_a_first_promotion_that_cannot_write_production_json_is_no_success(root, monkeypatch):
    def refuse(*_):
        raise InputError("No space left on device.")

    judged = evaluation(root, model(root, "first"))
    monkeypatch.setattr(Folder, "swap", refuse)
    with pytest.raises(InputError, match="No space"):
        promote(locate(root), [judged])


def test_inputs_follow_a_copied_root_and_an_artifact_copied_alone_keeps_its_ancestors(root, tmp_path):
    parent = model(root, "parent")
    child = model(root, "child", model=parent)
    shutil.copytree(child.uri, tmp_path / "alone/sft/child")
    shutil.copytree(root, tmp_path / "all")
    assert Artifact.open(tmp_path / "alone/sft/child").input("model").uri == parent.uri
    assert Artifact.open(tmp_path / "all/sft/child").input("model").uri == str(tmp_path / "all/sft/parent")


def test_a_link_to_a_root_is_no_move(root, tmp_path, rlhf):
    first, _ = promote_in_turn(root, "first", "second")
    (tmp_path / "link").symlink_to(root)
    assert rlhf("repair", "--root", tmp_path / "link").out == "Nothing needs repair.\n"
    assert rollback(locate(str(tmp_path / "link"))).entry.artifact == first.uri
