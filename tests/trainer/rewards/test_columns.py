"""Prompts keep their rows' other columns, and a judge function sees them."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.data.records import PromptRow
from tests import saving, stages
from tests.saving import assistant, user


@pytest.fixture
def prepare(tmp_path):
    def prepare(rows, kind="prompts", suffix=".jsonl", output="data", **settings):
        source = saving.source(tmp_path / f"rows{suffix}", rows)
        return stages.run("prepare", tmp_path / output, **{kind: source.uri, "heldout_fraction": 0} | settings)

    return prepare


def columns(artifact, split="train"):
    records = DataInput.find(artifact.uri, ["prompts"], 0).records("prompts", split)
    return [PromptRow.of(record).columns for record in records]


def schema(artifact, split="train"):
    return pq.read_schema(artifact.fetch("prompts/") / f"{split}.parquet")


@pytest.mark.parametrize("suffix", saving.WRITERS)
def test_prompts_keep_their_other_columns_but_for_blank_and_ignored_ones(prepare, capfd, suffix):
    rows = [{"question": "Sum?", "answer": "007", "Topic Name": "sums", "id": "a"}, {"question": "Sky?", "answer": ""}]
    found = columns(prepare(rows, suffix=suffix, columns="ignore=id"))
    assert found == [{"answer": "007", "topic_name": "sums"}, {}]
    assert "The prompts keep these columns for a reward: answer, topic_name." in capfd.readouterr().err


@pytest.mark.parametrize(
    ("values", "stored_as"),
    [
        (["a", "é"], pa.string()),
        ([0, -7], pa.int64()),
        ([0.5, 1e5], pa.float64()),
        ([False, True], pa.bool_()),
        ([1, "1", 1.0, True], pa.json_()),
        ([[1, "a", None], {"tests": [{"in": [2], "out": 0.5}], "empty": {}}], pa.json_()),
        ([2**63], pa.json_()),
        (["half \ud83d"], pa.json_()),
    ],
    ids=["text", "integers", "floats", "booleans", "mixed", "nested", "large", "surrogate"],
)
def test_values_keep_their_types(prepare, values, stored_as):
    artifact = prepare([{"prompt": number, "x": value} for number, value in enumerate(values)])
    assert repr([each["x"] for each in columns(artifact)]) == repr(values)
    assert schema(artifact).field("x").type == stored_as


def test_what_json_lacks_becomes_text(prepare):
    row = {"prompt": "a", "day": datetime.date(2026, 1, 2), "bounds": [0.0, float("inf")]}
    assert columns(prepare([row], suffix=".parquet")) == [{"day": "2026-01-02", "bounds": [0.0, "inf"]}]


def test_each_row_keeps_its_own_columns_on_either_side_and_across_row_groups(prepare):
    rows = [{"prompt": f"{n} " + "x" * 30_000} | ({"n": n} if n > 20 else {}) for n in range(150)]
    artifact = prepare(rows[:50] + [row | {"n": -1} for row in rows[:50]] + rows[50:], heldout_fraction=0.4)
    data = DataInput.find(artifact.uri, ["prompts"], 0)
    found = [PromptRow.of(record) for split in ("train", "heldout") for record in data.records("prompts", split)]
    assert {turns[0]["content"]: each.get("n") for turns, each in found} == {r["prompt"]: r.get("n") for r in rows}
    assert schema(artifact, "train") == schema(artifact, "heldout")


@pytest.mark.parametrize(
    ("kind", "row", "kept"),
    [
        ("instructions", {"prompt": "a", "completion": "b", "topic": "t"}, {"topic": "t"}),
        ("preferences", {"prompt": "a", "chosen": "b", "rejected": "c", "answer": "b"}, {"answer": "b"}),
        ("prompts", {"system": "s", "instruction": "a", "input": "i", "answers": ["b"]}, {"answers": ["b"]}),
        ("prompts", {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]}, {}),
    ],
)
def test_the_other_columns_are_those_that_the_record_is_not_made_of(prepare, kind, row, kept):
    assert columns(prepare([row], kind)) == [kept]


def test_other_columns_change_no_file_but_those_of_the_prompts(prepare):
    rows = [{"prompt": "a", "completion": "b"}]
    plain = prepare(rows, "instructions", output="plain")
    kept = prepare([rows[0] | {"id": 1}], "instructions", output="kept")
    ignored = prepare([rows[0] | {"id": 1}], "instructions", output="ignored", columns="ignore=id")
    assert plain.content("instructions/") == kept.content("instructions/")
    assert plain.content("prompts/") == ignored.content("prompts/") != kept.content("prompts/")
    assert schema(plain).names == ["prompt"]


@pytest.mark.parametrize("name", ["c", "x" * 201, "\ud83d"], ids=["too many", "too long", "not printable"])
def test_a_column_past_the_limits_is_named_and_left_out(prepare, monkeypatch, capfd, name):
    monkeypatch.setattr(limits, "KEPT_COLUMNS", 2 if name == "c" else 3)
    assert columns(prepare([{"prompt": "a", "a": 1}, {"prompt": "b", "b": 2, name: 3}])) == [{"a": 1}, {"b": 2}]
    assert f"The prompts lose the column {name!r:.60}" in capfd.readouterr().err


@pytest.fixture
def evaluate(rlhf, tmp_path):
    (tmp_path / "judge.py").write_text("def score(prompt, reply, answer, bonus=0):\n    return answer + bonus\n")
    flags = ["--model", "builtin://tiny-llama", "--baseline", "builtin://tiny-llama", "--max-new-tokens", 2]
    flags += ["--judge", f"{tmp_path}/judge.py:score", "--output", tmp_path / "out"]
    return lambda data: rlhf("evaluate", *flags, "--data", data)


SUMS = [{"question": f"What is {n} + 1?", "answer": n + 1} | ({"bonus": 0.5} if n else {}) for n in range(3)]


@pytest.mark.parametrize("is_raw", [False, True], ids=["prepared", "raw"])
def test_a_judge_gets_the_columns_that_it_names(prepare, evaluate, tmp_path, is_raw):
    data = saving.source(tmp_path / "raw.jsonl", SUMS) if is_raw else prepare(SUMS, "heldout_prompts")
    ended = evaluate(data.uri)
    samples = Artifact.open(str(tmp_path / "out")).rows("samples.jsonl")
    assert sorted(row["candidate_score"] for row in samples) == [1, 2.5, 3.5], ended.err
    assert sorted(row["columns"]["answer"] for row in samples) == [1, 2, 3]


def test_a_judge_that_names_an_absent_column_is_told_how_to_get_it(prepare, evaluate):
    ended = evaluate(prepare([{"prompt": "a"}], "heldout_prompts").uri)
    assert ended.code == 2
    assert "takes the column 'answer'" in ended.err
    assert "an earlier version prepared has no other columns" in " ".join(ended.err.split())
