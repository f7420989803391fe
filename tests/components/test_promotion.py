import json
import multiprocessing
import os
import uuid

import pytest

from kfp_rlhf.components.release import promotion
from kfp_rlhf.components.release.promotion import promote
from kfp_rlhf.components.release.rollback import rollback
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import Run
from tests import artifacts
from tests.artifacts import BASE, evaluation, model
from tests.s3_server import minio


@pytest.fixture
def root(tmp_path):
    return str(tmp_path / "root")


def promote_in_turn(root, *names):
    models = [model(root, name) for name in names]
    for baseline, candidate in zip([BASE, *models], models, strict=False):
        assert promote(locate(root), [evaluation(root, candidate, baseline)]).entry
    return models


def production(root):
    return json.loads(locate(root).read("registry/production.json"))


def test_a_server_finds_the_model_and_its_card_in_one_file(place):
    _, second = promote_in_turn(place, "first", "second")
    current = production(place)
    assert (current["version"], current["model"]) == (2, f"{second.uri}/model")
    assert locate(current["model"]).read("weights") == b"second"
    card = locate(place).read(current["card"].removeprefix(f"{place}/")).decode()
    assert "# Production model, version 2" in card
    assert "| model | org/base | revision:1 |" in card


def test_the_best_candidate_that_passed_wins(root):
    rates = {"passed": (0.7, False), "better": (0.8, False), "best-but-long": (0.9, True)}
    candidates = [
        evaluation(root, model(root, name), win_rate=rate, refused=why) for name, (rate, why) in rates.items()
    ]
    assert promote(locate(root), candidates).entry.model.endswith("/better/model")


def test_a_narrow_win_that_is_enough_for_one_candidate_is_not_for_one_of_three(root):
    candidates = [evaluation(root, model(root, name), win_rate=0.61, prompts=100) for name in "abc"]
    assert "The interval is wider, for 3 candidates." in promote(locate(root), candidates).reasons[0]
    assert promote(locate(root), candidates[:1]).entry


def test_an_evaluation_by_the_gate_of_format_1_promotes_nothing(root):
    like = evaluation(root, candidate := model(root, "new"))
    metrics = {name: like.metrics[name] for name in ("win_rate", "candidate", "passed", "reasons")}
    old = artifacts.output(root, "evaluate", "old", model=candidate, baseline=artifacts.BASE)
    [reason] = promote(locate(root), [old.publish(artifacts.folder_with("samples.jsonl", ""), metrics)]).reasons
    assert reason.endswith("Evaluate again.")


def test_a_candidate_that_failed_leaves_production_alone(root):
    [first] = promote_in_turn(root, "first")
    decision = promote(locate(root), [evaluation(root, model(root, "worse"), first, refused=True)])
    assert (decision.entry, decision.reasons, decision.settled) == (None, [artifacts.REFUSAL], True)
    assert production(root)["artifact"] == first.uri


def test_a_candidate_judged_against_an_older_model_cannot_replace_a_newer_one(root):
    first, second = promote_in_turn(root, "first", "second")
    decision = promote(locate(root), [evaluation(root, model(root, "slow"), first)])
    assert (decision.entry, decision.settled) == (None, False)
    assert "not the one in production now" in decision.reasons[0]
    assert production(root)["artifact"] == second.uri


def test_a_retried_step_promotes_once_and_still_reports_it(root):
    judged = [evaluation(root, model(root, "first"))]
    run = Run.of(root, "a")
    assert promote(locate(root), judged, run).entry == promote(locate(root), judged, run).entry
    assert promote(locate(root), judged, Run.of(root, "b")).reasons == ["It is in production already."]
    assert production(root)["version"] == 1


def test_rollbacks_walk_back_and_a_withdrawn_model_is_not_promoted_again(root, rlhf):
    first, second, third = promote_in_turn(root, "first", "second", "third")
    assert rlhf("rollback", "--root", root, "--json").json["artifact"] == second.uri
    again = rlhf("promote", "--root", root, "--evaluation", evaluation(root, third, second).uri, "--json")
    assert again.code == 3
    again = json.loads(again.out)
    assert (again["outcome"], again["reasons"][0][:18]) == ("rejected", "It was rolled back")
    assert rlhf("rollback", "--root", root, "--json").json["artifact"] == first.uri
    assert rlhf("rollback", "--root", root, "--json").json["model"] == "org/base"
    assert "does not hold an earlier model" in rlhf("rollback", "--root", root).err

    assert rlhf("rollback", "--root", root, "--to", 3, "--json").json["artifact"] == third.uri
    history = rlhf("history", "--root", root, "--json").json
    assert [(each["version"], each["action"], each["withdrawn"]) for each in history] == [
        (7, "rollback", False),
        (6, "rollback", False),
        (5, "rollback", True),
        (4, "rollback", True),
        (3, "promote", False),
        (2, "promote", True),
        (1, "promote", True),
    ]
    assert rlhf("history", "--root", root).out.splitlines()[0].endswith(f"{third.uri}/model  in production")


def test_a_rollback_is_not_undone_by_the_models_child_or_its_sibling_candidate(root):
    first, second = promote_in_turn(root, "first", "second")
    rollback(locate(root))
    child, sibling = model(root, "child", stage="ppo", model=second), model(root, "sibling")
    for candidates in ([child], [sibling, second]):
        assert promote(locate(root), [evaluation(root, each, first) for each in candidates]).entry is None
    assert promote(locate(root), [evaluation(root, sibling, first)]).entry


def test_a_rollback_to_a_model_that_is_gone_changes_nothing(root):
    first, second = promote_in_turn(root, "first", "second")
    first.location.delete(first.location.names())
    with pytest.raises(InputError, match="version 1 is gone or damaged"):
        rollback(locate(root))
    assert production(root)["artifact"] == second.uri


def test_a_promotion_that_dies_before_its_conditional_write_is_not_in_the_history(root, monkeypatch):
    [first] = promote_in_turn(root, "first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(Folder, "swap", lambda *_: 1 / 0)
        promote(locate(root), [evaluation(root, model(root, "lost"), first)])
    promote(locate(root), [evaluation(root, model(root, "second"), first)])
    assert [each.artifact.rpartition("/")[2] for each in Registry(locate(root)).history()] == ["second", "first"]


def race(root, uri, barrier, results):
    """Every racer has read production before any of them writes."""
    card = promotion.model_card
    promotion.model_card = lambda *arguments: [barrier.wait(60), card(*arguments)][1]
    results.put((uri, promote(locate(root), [Artifact.open(uri)]).entry is not None))


@pytest.fixture(params=["folder", "seaweedfs", "minio"])
def store(request, tmp_path, monkeypatch):
    if request.param != "minio":
        yield request.getfixturevalue("s3") if request.param == "seaweedfs" else str(tmp_path / "root")
        return
    with minio(tmp_path) as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        yield f"s3://tests/{uuid.uuid4().hex}"


@pytest.mark.slow
def test_eight_racing_promotions_have_exactly_one_winner(store):
    context, baseline = multiprocessing.get_context("fork"), BASE
    for version in (1, 2):  # The first round creates the file, and the second replaces it.
        uris = [evaluation(store, model(store, f"{version}-{n}"), baseline).uri for n in range(8)]
        barrier, results = context.Barrier(8), context.Queue()
        racers = [context.Process(target=race, args=(store, uri, barrier, results)) for uri in uris]
        for racer in racers:
            racer.start()
        outcomes = dict(results.get(timeout=120) for _ in racers)
        for racer in racers:
            racer.join()

        [winner] = [uri for uri, won in outcomes.items() if won]
        assert (production(store)["evaluation"], production(store)["version"]) == (winner, version)
        assert len((locate(store) / "registry/history").names()) == version
        baseline = Artifact.open(production(store)["artifact"])


@pytest.mark.slow
def test_a_line_longer_than_the_stack_is_promoted_and_shown_whole(root, rlhf, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    line = [BASE]
    for week in range(1050):
        line.append(model(root, f"week{week}", model=line[-1]))
    assert promote(locate(root), [evaluation(root, line[-1])]).entry

    lines = rlhf("lineage", "production", "--root", root).out.splitlines()
    assert [each.split()[1] for each in lines if each.lstrip().startswith("sft  ")] == [e.uri for e in line[:0:-1]]
    assert max(len(each) - len(each.lstrip()) for each in lines) < 60
    tree = rlhf("lineage", "production", "--root", root, "--json").json
    assert (tree["verdicts"][0]["promoted_as"], tree["inputs"][0]["made_by"]["uri"]) == ([1], line[-2].uri)
    assert json.dumps(tree).count('"stage"') == 1050
