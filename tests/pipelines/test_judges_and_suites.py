"""LLM judges and suites in a recipe: what `rlhf check` finds, what a cluster is shown, and what a run decides."""

import json
from pathlib import Path

import pytest
import yaml

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.store import locate
from tests import judge_server, ranks, tiny
from tests.graphs import GraphRun
from tests.judge_server import MODEL, prefers_good, says
from tests.s3_server import free_ports
from tests.stages import assert_same_result, run

endpoint = judge_server.endpoint

KEY = "sk-3x4mpl3-k3y"
CASE = {"prompt": "<b>1</b> hello", "must_not_contain": "good"}


@pytest.fixture
def recipe(tmp_path, tiny_model, endpoint):
    """Its model learns to say "good". Its files are named by paths that start at its own folder."""
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n} hello", "completion": "good"} for n in range(99)])
    tiny.write_rows(tmp_path / "cases.jsonl", [CASE])
    (tmp_path / "rubric.md").write_text("Say good.")
    sampling = {"max_new_tokens": 3, "temperature": 0.2, "precision": "fp32", "max_sameness_rise": None}
    sections = {
        "model": str(tiny_model("gpt2")),
        "data": {"instructions": "rows.jsonl"},
        "prepare": {"heldout_fraction": 0.4},
        "sft": {"lr": 1e-2, "max_steps": 25, "precision": "fp32"},
        "evaluate": endpoint.settings | sampling | {"judge_rubric": "rubric.md"},
        "second": endpoint.settings | sampling | {"stage": "evaluate", "judge_model": "other"},
    }
    (tmp_path / "desk.yaml").write_text(json.dumps(sections))
    return tmp_path / "desk.yaml"


@pytest.mark.slow
def test_a_candidate_is_promoted_only_if_every_judge_and_every_suite_agrees(recipe, endpoint, tmp_path):
    def outcome(run_id, *overrides):
        loaded = Recipe.load(str(recipe), overrides).on("local")
        return GraphRun(loaded, str(tmp_path / "root"), run_id, tmp_path).run()

    def unsure_without_a_rubric(material):
        return prefers_good(material) if "Say good." in endpoint.bodies[-1]["messages"][0]["content"] else says("A=B")

    endpoint.answer = unsure_without_a_rubric
    first = outcome("1")
    passed = [Artifact.open(first.stages[name].uri).metrics["passed"] for name in ("evaluate", "second")]
    assert (first.outcome, passed) == ("rejected", [True, False])
    assert Path(first.report).read_text().count("<th>Model</th>") == 2  # Each judge has its own table.
    endpoint.headers = []
    assert (outcome("2").outcome, endpoint.headers) == ("unchanged", [])

    agreeing = [f"second.judge_rubric={tmp_path}/rubric.md", f"second.suite={tmp_path}/cases.jsonl"]
    refused = outcome("3", *agreeing)
    assert refused.reasons == ["The number of regressed cases in the suite cases.jsonl is 1, and must be at most 0."]
    shown = Path(refused.report).read_text().partition("Cases that got worse")[2].partition("</table>")[0]
    assert "&lt;b&gt;1&lt;/b&gt; hello" in shown
    assert "this reply has &#39;good&#39;" in shown
    assert outcome("4", *agreeing, "second.max_regressed_cases=1").outcome == "promoted"
    [card] = (tmp_path / "root").glob("**/cards/*.md")
    assert f"judged by {MODEL} at {endpoint.url}" in card.read_text()


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        ([], 0, f"The judge {MODEL} at http://127.0.0.1"),
        (["evaluate.judge=DEAD"], 1, "no connection"),
        (["evaluate.judge=DEAD", "cluster.namespace=team"], 0, "only the pods can reach it"),
        (["second.judge_model=othr"], 2, "Did you mean 'other'"),
        (["evaluate.judge_key=env://UNSET_KEY"], 2, "UNSET_KEY, which is not set"),
        (["evaluate.judge_key=env://UNSET_KEY", "cluster.namespace=team"], 0, "was not asked"),
        (["evaluate.judge_rubric=gone.md"], 2, "judge_rubric: There is no file"),
        (["evaluate.suite=rows.jsonl"], 2, "rows.jsonl, line 1: Unknown setting 'completion'"),
        pytest.param(["evaluate.suite=cases.jsonl", "evaluate.suite_draws=2"], 2, "5 or more", marks=pytest.mark.slow),
    ],
)
def test_a_check_asks_each_judge_and_reads_each_suite(recipe, rlhf, tmp_path, monkeypatch, overrides, code, message):
    monkeypatch.chdir(tmp_path)
    dead = f"http://127.0.0.1:{free_ports(1)[0]}/v1"
    ended = rlhf("check", recipe, "--root", "root", *(f"--set={each.replace('DEAD', dead)}" for each in overrides))
    assert (ended.code, message in ended.out + ended.err) == (code, True), ended


FOR_A_CLUSTER = {
    "model": "org/model",
    "data": {"instructions": "s3://team/chats.jsonl"},
    "sft": None,
    "evaluate": {
        "judge": "https://judge.example.com/v1",
        "judge_model": MODEL,
        "judge_key": "env://JUDGE_KEY",
        "judge_rubric": "s3://team/rubric.md",
        "judge_options": {"temperature": None},
        "suite": ["s3://team/cases.jsonl", "lm-eval://gsm8k"],
        "env": {"JUDGE_KEY": {"secret": "judge", "key": "key"}},
    },
}


@pytest.mark.parametrize(
    ("override", "code", "message"),
    [
        ("evaluate.seed=0", 0, ""),
        (f"evaluate.env={{JUDGE_KEY: {KEY}}}", 2, "evaluate.env.JUDGE_KEY has a value whose credentials"),
        (f"cluster.env={{JUDGE_KEY: {KEY}}}", 2, "cluster.env.JUDGE_KEY has a value whose credentials"),
        ("evaluate.env={}", 0, "JUDGE_KEY, which a job's pods do not have"),
        ("evaluate.judge_rubric=rubric.md", 0, "judge_rubric is the local path"),
        ("evaluate.suite=cases.py:cases", 0, "suite is the local path"),
    ],
)
def test_compiling_refuses_a_key_and_warns_of_what_the_pods_lack(rlhf, tmp_path, monkeypatch, override, code, message):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    (tmp_path / "desk.yaml").write_text(json.dumps(FOR_A_CLUSTER))
    ended = rlhf("compile", tmp_path / "desk.yaml", "--set", override, "--output", tmp_path / "out.yaml")
    assert (ended.code, message in ended.err) == (code, True), ended
    assert KEY not in ended.out + ended.err + ("" if code else (tmp_path / "out.yaml").read_text())


def test_a_job_gets_its_key_from_the_secret_and_its_files_by_their_addresses(rlhf, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    values = FOR_A_CLUSTER["evaluate"] | dict.fromkeys(("model", "baseline", "data", "output"), "s3://team/x")
    (tmp_path / "job.yaml").write_text(json.dumps(values | {"launcher": "pytorchjob", "namespace": "team"}))
    flags = ["--config", tmp_path / "job.yaml", "--dry-run", "--suite=s3://team/a.csv", "--suite=s3://team/b.py:cases"]
    ended = rlhf("evaluate", *flags, "--judge-options={max_tokens: 9}")
    *_, job = yaml.safe_load_all(ended.out)
    [replicas] = job["spec"]["pytorchReplicaSpecs"].values()
    [container] = replicas["template"]["spec"]["containers"]
    [variable] = [each for each in container["env"] if each["name"] == "JUDGE_KEY"]
    assert (variable["valueFrom"]["secretKeyRef"], KEY in ended.out) == ({"name": "judge", "key": "key"}, False)
    given = json.loads(container["args"][-1])
    assert [given[name] for name in ("suite", "judge_rubric", "judge_options")] == [
        ["s3://team/a.csv", "s3://team/b.py:cases"],
        "s3://team/rubric.md",
        {"max_tokens": 9},
    ]
    assert rlhf("evaluate", *flags, f"--env={{JUDGE_KEY: {KEY}}}").code == 2


def test_two_ranks_that_read_a_bucket_give_what_one_gives_and_ask_no_more(s3, endpoint, tiny_model, tmp_path):
    files = {"rubric.md": "Say good.", "cases.jsonl": json.dumps({"prompt": "hello", "must_match": "[a-m]"})}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        locate(s3).write(name, text.encode())
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n} hello"} for n in range(5)])
    values = {"model": str(tiny_model("gpt2")), "baseline": str(tiny_model("llama")), "data": str(data)}
    values |= endpoint.settings | {"max_new_tokens": 4}
    endpoint.answer = lambda material: says("A>B" if material["reply_A"] > material["reply_B"] else "B>A")

    def at(place):
        return values | {"judge_rubric": f"{place}/rubric.md", "suite": f"{place}/cases.jsonl"}

    alone, asked = run("evaluate", tmp_path / "one", **at(tmp_path)), len(endpoint.bodies)
    ranks.launch(tmp_path, 2, {"two": ["evaluate", at(s3) | {"output": f"{s3}/two"}]})
    assert_same_result(alone, two := Artifact.open(f"{s3}/two"))
    assert (two.rows("suites.jsonl"), len(endpoint.bodies)) == (alone.rows("suites.jsonl"), 2 * asked)
