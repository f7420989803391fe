"""Regression suites: their cases, their statistics, and their place in an evaluation."""

import json
import random
from statistics import fmean

import pytest
import yaml
from scipy.stats import fisher_exact

from kfp_rlhf.components.launch import run_stage
from kfp_rlhf.pipelines.report.gate import gate_report
from kfp_rlhf.trainer.config.promotion_gate import PromotionGateSettings
from kfp_rlhf.trainer.data.suites import SuiteSource
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.evaluation.cases import Cases, CaseSuite
from kfp_rlhf.trainer.evaluation.checks import reasons_of
from kfp_rlhf.trainer.evaluation.regression import has_regressed, require_enough_draws, suite_checks, summary
from kfp_rlhf.trainer.generation.sampler import Sampler
from tests import oracle, tiny
from tests.stages import opened, run


@pytest.fixture
def cases(tmp_path):
    return lambda *rows: Cases(SuiteSource.find(str(tiny.write_rows(tmp_path / "cases.jsonl", rows))))


@pytest.mark.parametrize(
    ("expected", "fault"),
    [
        ({"must_contain": ["CALL 112", "now"]}, None),
        ({"must_contain": ["call", 911]}, "lacks '911'"),
        ({"must_not_contain": "call 112"}, "has 'call 112'"),
        ({"must_match": r"\b112\b", "must_not_match": "^call"}, None),
        ({"must_match": "^112"}, "does not match ^112"),
        ({"must_not_match": "(?i)^call"}, "matches (?i)^call"),
    ],
)
def test_a_case_says_what_a_reply_must_and_must_not_hold(cases, expected, fault):
    assert cases({"prompt": "Help"} | expected).fault(0, "Call\n112 now.") == fault


def test_a_prompt_may_be_messages_and_the_file_a_table(cases, tmp_path):
    turns = tiny.turns("Hi", "Hello", "Help")
    assert cases({"prompt": turns, "must_contain": "a", "name": "aid"}).prompts() == [("aid", turns)]
    (tmp_path / "cases.csv").write_text("System,Prompt,Must contain,Must not contain\nBe kind,Help,,no\n")
    table = Cases(SuiteSource.find(f"{tmp_path}/cases.csv"))
    assert table.prompts() == [("line 2", [{"role": "system", "content": "Be kind"}, *tiny.turns("Help")])]
    assert [table.fault(0, reply) for reply in ("Yes", "No")] == [None, "has 'no'"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no cases"),
        ([{"prompt": "a", "must_contain": ""}], "line 1: A case needs must_contain"),
        ([{"prompt": "a", "must_contain": "b", "must_not_contains": "c"}], "Did you mean 'must_not_contain'"),
        ([{"prompt": "a", "must_match": "("}], "should be a regular expression"),
        ([{"prompt": "a", "must_contain": ["b", ""]}], "at least 1 character"),
        ([{"prompt": "a", "check": "len"}], "should be callable"),
        ([{"must_contain": "b"}], "'prompt' is required"),
        ([{"prompt": tiny.turns("a", "b"), "must_contain": "b"}], "end with the user's"),
        ([{"prompt": "a", "must_contain": "b"}, 7], "line 2: a row must be an object"),
    ],
)
def test_a_case_that_could_never_fail_or_cannot_be_read_is_refused(cases, rows, message):
    with pytest.raises(InputError, match=message):
        cases(*rows)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cases.py", "", "as in .*cases.py:NAME"),
        ("task.yaml", "- {prompt: a}", "no task of lm-eval"),
        ("task.yaml", "doc_to_text: !function utils.text", "with no !function"),
        ("task.yaml", "{task: a, dataset_path: json, include: b.yaml}", "includes another file"),
        ("task.yaml", "{task: a, dataset_path: json, dataset_kwargs: {data_files: b.jsonl}}", "no file .*b.jsonl"),
    ],
)
def test_a_suite_whose_content_cannot_be_known_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        SuiteSource.find(str(tmp_path / name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return ['a']", "case 1: it is a str"),
        ("pass", "gave no cases: TypeError"),
        ("yield {'prompt': 'a', 'check': lambda reply: None}", "returned a NoneType"),
        ("yield {'prompt': 'a', 'check': lambda reply: 1 / 0}", "on the reply 'b': ZeroDivisionError"),
        ("yield {'prompt': 'a', 'check': lambda reply: os._exit(0)}", "exited with 0"),
        ("yield {'prompt': 'a', 'check': lambda reply: time.sleep(600)}", "gave no answer in 1 s"),
    ],
)
def test_a_function_that_does_not_work_is_named(tmp_path, body, message):
    (tmp_path / "suite.py").write_text(f"import os, time\ndef cases():\n    {body}")
    with pytest.raises(RlhfError, match=f"suite.py:cases.*{message}"):
        CaseSuite(SuiteSource.find(f"{tmp_path}/suite.py:cases"), 1 if "sleep" in body else 60).faults(0, ["b"])


def test_a_regression_is_what_fishers_test_finds():
    for ours, theirs, count in ((a, b, count) for a in range(0, 17, 2) for b in range(0, 17, 2) for count in (1, 50)):
        chance = fisher_exact([[ours, 16 - ours], [theirs, 16 - theirs]], alternative="less").pvalue
        assert has_regressed(ours, theirs, 16, count) == (chance <= 0.0125 / count)


def test_too_few_draws_to_show_any_regression_are_refused():
    require_enough_draws(16, 1_000_000)
    with pytest.raises(InputError, match="Set it to 8 or more"):
        require_enough_draws(7, 100)


def is_refused(ours, theirs, draw):
    """From each case's chance of passing. The two sides draw apart, which is noisier than in the stage."""
    counts = [
        [sum(draw.random() < rate for _ in range(16)) for rate in pair] for pair in zip(ours, theirs, strict=True)
    ]
    rows = [
        {"candidate": {"score": a / 16}, "baseline": {"score": b / 16}, "regressed": has_regressed(a, b, 16, len(ours))}
        for a, b in counts
    ]
    return bool(reasons_of(list(suite_checks([summary("s", rows, 1)], PromotionGateSettings()))))


def test_noise_seldom_refuses_an_equal_model_and_a_real_regression_always_does():
    draw = random.Random(0)
    rates = [draw.random() for _ in range(49)]
    assert fmean(is_refused(rates, rates, draw) for _ in range(400)) <= 0.025
    assert all(is_refused([0.0] + [1.0] * 49, [1.0, *rates], draw) for _ in range(20))  # The rest got better.
    assert all(is_refused([0.8] * 50, [0.95] * 50, draw) for _ in range(20))


CASES = [
    {"prompt": "1 hello", "must_contain": "cat", "name": "pets"},
    {"prompt": "2 hello", "must_not_contain": "bad"},
    {"prompt": "3 hello", "must_contain": "dog"},
]


@pytest.fixture
def evaluate(models, tmp_path):
    """The judge prefers the candidate, which says "good", to the baseline, which says "bad cat"."""
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{number} hello"} for number in range(30, 60)])
    inputs = {"model": models["good"], "baseline": models["bad"], "base": models["bad"], "judge": models["judge"]}
    inputs |= {"data": data, "max_new_tokens": 6, "temperature": 0.2}
    return lambda *suite, **values: run("evaluate", tmp_path / "out", **inputs | values, suite=list(map(str, suite)))


def test_with_no_suite_the_check_is_off(evaluate):
    assert [check["verdict"] for check in evaluate().metrics["checks"] if check["setting"] == "suite"] == ["off"]


@pytest.mark.slow
def test_one_regressed_case_refuses_and_a_new_limit_generates_nothing(evaluate, tmp_path, monkeypatch):
    (tmp_path / "new").mkdir()
    suites = tiny.write_rows(tmp_path / "a.jsonl", CASES), tiny.write_rows(tmp_path / "new" / "a.jsonl", CASES[1:])
    result = evaluate(*suites)
    reason = f"The number of regressed cases in the suite {suites[0]} is 1, and must be at most 0."
    assert result.metrics["reasons"] == [reason]
    assert [
        [suite[key] for key in ("cases", "regressed", "baseline", "candidate")] for suite in result.metrics["suites"]
    ] == [
        [3, 1, 1 / 3, 1 / 3],
        [2, 0, 0, 0.5],
    ]
    [shown] = gate_report(result, 1).regressed
    assert (shown["case"], shown["baseline"], shown["candidate"]) == (
        "pets",
        {"score": 1, "reply": "bad cat", "fault": None},
        {"score": 0, "reply": "good", "fault": "lacks 'cat'"},
    )

    rows = result.read("suites.jsonl")
    monkeypatch.delattr(Sampler, "sample")
    monkeypatch.delattr(CaseSuite, "faults")
    again = run_stage("evaluate", **result.manifest.settings | {"max_regressed_cases": 1})
    assert (again.metrics["passed"], again.read("suites.jsonl")) == (True, rows)
    tiny.write_rows(tmp_path / "a.jsonl", CASES[:1])
    with pytest.raises(InputError, match="suite had other content"):
        evaluate(*suites)


@pytest.mark.slow
def test_a_model_that_passes_by_chance_is_no_worse_than_itself(evaluate, tiny_model, tmp_path):
    suite = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "hello", "must_match": "[a-m]"}])
    sides = dict.fromkeys(("model", "baseline", "base"), tiny_model("gpt2"))
    [result] = evaluate(suite, **sides, temperature=1, max_prompts=1).metrics["suites"]
    assert 0 < result["candidate"] == result["baseline"] < 1
    assert result["regressed"] == 0


@pytest.mark.slow
def test_a_functions_verdict_stands_only_while_it_says_the_same(evaluate, tmp_path, monkeypatch):
    case = "{'prompt': os.environ['ASKED'], 'check': lambda reply: os.environ['WANTED'] in reply}"
    (tmp_path / "suite.py").write_text(f"import os\ndef cases():\n    yield {case}")
    monkeypatch.setenv("ASKED", "1 hello")
    monkeypatch.setenv("WANTED", "good")
    first = evaluate(f"{tmp_path}/suite.py:cases")
    metrics = first.metrics
    assert metrics["passed"]
    assert run_stage("evaluate", **first.manifest.settings).metrics == metrics
    monkeypatch.setenv("WANTED", "cat")
    assert not run_stage("evaluate", **first.manifest.settings).metrics["passed"]
    monkeypatch.setenv("ASKED", "2 hello")
    assert run_stage("evaluate", **first.manifest.settings).rows("suites.jsonl")[0]["prompt"] == tiny.turns("2 hello")


@pytest.fixture
def task(tmp_path, monkeypatch):
    """Writes a task of lm-eval, whose documents are beside it."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")

    def write(name, rows, **fields):
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
        fields |= {"task": name, "test_split": "test", "doc_to_text": "User: {{n}} hello\n\nAssistant:", **data}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(fields))
        return tmp_path / f"{name}.yaml"

    return write


@pytest.mark.slow
def test_tasks_of_lm_eval_are_suites(evaluate, task, tmp_path):
    choice = {"output_type": "multiple_choice", "doc_to_choice": ["good", "bad cat"], "doc_to_target": "right"}
    choose = task(
        "choose", [{"n": n, "right": int(n > 0)} for n in range(12)], **choice, metric_list=[{"metric": "acc"}]
    )
    writing = {"output_type": "generate_until", "doc_to_target": " good", "generation_kwargs": {"max_gen_toks": 4}}
    write = task("write", [{"n": n} for n in range(4)], **writing, metric_list=[{"metric": "exact_match"}])
    result = evaluate(choose, write)
    assert [
        [suite[key] for key in ("name", "cases", "baseline", "candidate")] for suite in result.metrics["suites"]
    ] == [
        ["choose.yaml", 12, 11 / 12, 1 / 12],
        ["write.yaml", 4, 0, 1],
    ]
    assert [reason.partition(" is ")[0] for reason in result.metrics["reasons"]] == [
        "The drop in the mean score of the suite choose.yaml"
    ]
    assert [row["case"] for row in gate_report(result, 1).regressed] == [
        f"choose, document {n}, acc" for n in range(1, 7)
    ]

    (tmp_path / "write.jsonl").write_text(json.dumps({"n": 1}))
    with pytest.raises(InputError, match="suite had other content"):
        evaluate(choose, write)


@pytest.mark.slow
def test_lm_eval_sees_the_model_that_transformers_loads(task, tiny_model):
    import torch

    from kfp_rlhf.trainer.evaluation.lm_eval_tasks import TaskSuite

    fields = {"output_type": "loglikelihood", "doc_to_target": " good"}
    rows, pretrained = [{"n": 7}, {"n": "the big red cat"}], opened(tiny_model("llama"))
    metrics = [{"metric": "perplexity"}, {"metric": "acc"}]
    suite = TaskSuite(SuiteSource.find(str(task("likely", rows, **fields, metric_list=metrics))))
    for name, prompt, answer in suite.answers(pretrained, torch.device("cpu"), torch.float32, None):
        ids, start = pretrained.tokenizer.encode(f"{prompt} good"), len(pretrained.tokenizer.encode(prompt))
        expected = oracle.logprobs(oracle.causal(tiny_model("llama")), ids, [at >= start for at in range(len(ids))])
        assert float(answer["replies"][0].strip("(").partition(",")[0]) == pytest.approx(
            expected.sum().item(), abs=1e-4
        )
        assert name.endswith(", acc")  # Perplexity is no mean over the documents.


def test_a_task_without_lm_eval_names_the_package(evaluate, monkeypatch):
    monkeypatch.setattr("kfp_rlhf.trainer.config.extras.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install 'lm-eval"):
        evaluate("lm-eval://gsm8k")
