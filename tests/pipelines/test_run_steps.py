"""A run's first and last step, called in this process with the arguments that the graph gives them."""

import contextlib
import json
import re
import signal

import pytest
from filelock import FileLock

from kfp_rlhf.components.release.promotion import promote
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import digest
from kfp_rlhf.trainer.store.runs import Plan, Run, StepRecord, all_runs, last_finished
from kfp_rlhf.trainer.store.scratch import cache_folder
from tests import artifacts, tiny
from tests.graphs import GraphRun


@pytest.fixture
def root(tmp_path):
    return str(tmp_path / "root")


@pytest.fixture
def call(root, tmp_path):
    def step(name, *overrides, run_id="1", **parameters):
        return GraphRun(Recipe.load("smoke", overrides).on(None), root, run_id, tmp_path, **parameters).call(name)

    return step


def test_parameters_go_over_the_cluster_section_and_under_a_stages_own(call):
    given = {"nodes": 3, "gpus": 2, "trainer_image": "mine:python3.11", "sft_settings": '{"max-steps": 7, "gpus": 8}'}
    outputs = call("start", "ppo.nodes=5", **given)
    sft, ppo, prepare = (
        json.loads(text) for text in (outputs.sft_settings, outputs.ppo_settings, outputs.prepare_settings)
    )
    assert [sft[name] for name in ("nodes", "gpus", "image", "max_steps", "lr")] == [3, 8, "mine:python3.11", 7, "5e-3"]
    assert (int(ppo["nodes"]), ppo["gpus"], ppo["launcher"]) == (5, 2, "auto")
    assert "nodes" not in prepare


@pytest.mark.parametrize(
    ("override", "message"),
    [('{"model": "x"}', "cannot change model"), ('{"epoch": 1}', "Did you mean 'epochs'"), ("lr=1", "not valid JSON")],
)
def test_a_bad_parameter_fails_the_run_at_once_and_the_last_step_says_why(call, tmp_path, override, message):
    with pytest.raises(SystemExit, match="2"):
        call("start", sft_settings=override)
    assert call("finish") == "failed"
    assert message in (tmp_path / "summary").read_text()


@pytest.mark.parametrize(
    ("overrides", "lacking"),
    [
        ([], ["3 preferences, where reward_gate.min_pairs is 20", "3 prompts, where evaluate.min_prompts is 20"]),
        (["reward_gate.min_pairs=3", "evaluate.min_prompts=4"], ["3 prompts, where evaluate.min_prompts is 4"]),
        (["promote=false"], ["3 preferences, where reward_gate.min_pairs is 20"]),
        (["reward_gate=false", "evaluate.min_prompts=3"], []),
        (["reward.data=builtin://smoke/preferences.jsonl", "evaluate.data=builtin://smoke/preferences.jsonl"], []),
    ],
)
def test_a_run_that_holds_out_too_little_for_a_gate_fails_at_prepare(call, root, tmp_path, overrides, lacking):
    pairs = [{"prompt": f"Question {number}", "chosen": "Yes.", "rejected": "No."} for number in range(9)]
    train, heldout = (tiny.write_rows(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate([pairs[3:], pairs[:3]]))
    data = [f"data.preferences={train}", f"prepare.heldout_preferences={heldout}", "prepare.heldout_fraction=0"]
    recipe = Recipe.load("smoke", [*data, *overrides]).on("local")
    with pytest.raises(SystemExit, match="2") if lacking else contextlib.nullcontext():
        GraphRun(recipe, root, "1", tmp_path).run(until="prepare")
    call("finish")
    result = Run.of(root, "1").result()
    assert result.failed_step == ("prepare" if lacking else "sft")
    assert re.findall(r"\d+ \w+, where \S+ is \d+", result.reasons[0]) == lacking


def test_a_step_that_leaves_no_word_fails_the_run(call, root, tmp_path):
    call("start")
    assert call("finish") == "failed"
    assert "The step prepare was stopped or lost" in (tmp_path / "report").read_text()
    assert call("start", run_id="2").Output == "yes"


def test_a_promotion_counts_though_its_step_is_lost_and_the_report_and_the_webhook_fail(call, root, monkeypatch, capfd):
    run = Run.of(root, "1")
    run.begin(Plan(steps=["promote"]))
    run.record("start", StepRecord(done=True))
    promote(locate(root), [artifacts.evaluation(root, artifacts.model(root, "first"))], run)
    monkeypatch.setattr("kfp_rlhf.pipelines.run.finish.render_report", lambda *_: 1 / 0)
    monkeypatch.setattr("kfp_rlhf.pipelines.run.notify._PAUSES", (0,))
    assert call("finish", "notify.webhook=http://[bad") == "promoted"
    assert (last_finished(locate(root)).settled, run.result().version, run.result().report) == (True, 1, None)
    assert "The webhook was not told" in capfd.readouterr().err


def test_a_root_that_cannot_be_written_fails_the_last_step_too(call, tmp_path):
    (tmp_path / "root").touch()
    with pytest.raises(SystemExit, match="2"):
        call("finish")
    assert "Cannot write" in (tmp_path / "summary").read_text()


def test_production_is_the_base_model_until_there_is_one(call, root):
    assert call("start").production == "builtin://tiny-llama"
    first = artifacts.model(root, "first")
    promote(locate(root), [artifacts.evaluation(root, first)])
    started = call("start", run_id="2")
    assert (started.production, json.loads(started.evaluate_settings)["base"]) == (first.uri, "builtin://tiny-llama")


@pytest.mark.parametrize("settled", [False, True])
def test_the_result_says_whether_the_same_run_could_end_otherwise(call, root, settled):
    call("start")
    Run.of(root, "1").record("prepare", StepRecord(done=True, reasons=["A gate said no."], settled=settled))
    assert (call("finish"), last_finished(locate(root)).settled) == ("rejected", settled)


def test_a_second_run_on_the_same_root_does_not_start(rlhf, root):
    with FileLock(cache_folder() / "locks" / digest(root)):
        code, _, err = rlhf("run", "smoke", "--root", root)
    assert (code, locate(root).names()) == (1, [])
    assert "is still working under" in err


@pytest.mark.slow
def test_a_step_that_crashes_shows_its_last_lines_and_fails_the_run(rlhf, root, tmp_path):
    (tmp_path / "judge.py").write_text("import os\nos.write(2, b'last words\\n')\nos.kill(os.getppid(), 9)")
    (tmp_path / "crash.yaml").write_text(
        "model: builtin://tiny-llama\nevaluate: {model: model, judge: 'judge.py:f', data: builtin://smoke/preferences.jsonl}"
    )
    code, out, err = rlhf("run", tmp_path / "crash.yaml", "--root", root, "--json")
    assert (code, json.loads(out)["failed_step"]) == (1, "evaluate")
    assert "last words\nError: A process of evaluate was killed" in err


@pytest.mark.slow
def test_what_a_judge_prints_stays_out_of_the_result(rlhf, root, tmp_path):
    (tmp_path / "judge.py").write_text("def f(prompt, reply):\n    print('thinking')\n    return 0")
    evaluate = {"model": "model", "judge": "judge.py:f", "data": "builtin://smoke/preferences.jsonl", "max_prompts": 2}
    (tmp_path / "a.yaml").write_text(json.dumps({"model": "builtin://tiny-llama", "evaluate": evaluate}))
    runs = [rlhf("run", tmp_path / "a.yaml", "--root", root, "--json") for _ in range(2)]
    assert [(each.json["outcome"], "thinking" in each.err) for each in runs] == [
        ("rejected", True),
        ("unchanged", True),
    ]


@pytest.mark.parametrize(("number", "message"), [(signal.SIGTERM, "got SIGTERM"), (signal.SIGINT, "Interrupted")])
def test_a_signal_while_a_step_is_planned_ends_the_run_with_a_result(rlhf, root, monkeypatch, number, message):
    monkeypatch.setattr("kfp_rlhf.components.steps.Job.plan", lambda *_, **__: signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    code, _, err = rlhf("run", "smoke", "--root", root)
    signal.signal(signal.SIGINT, previous)
    [result] = [run.result() for run in all_runs(locate(root))]
    assert (code, message in err, result.outcome, result.failed_step) == (128 + number, True, "failed", "prepare")
