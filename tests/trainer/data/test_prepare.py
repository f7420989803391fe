import datetime
import gzip
import hashlib
import itertools
import json
import subprocess
import sys
import tracemalloc

import pyarrow.parquet as pq
import pytest

from kfp_rlhf.trainer.data.prepare import prepare_data
from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import InputError
from tests import saving


class Prepared:
    def __init__(self, folder, metrics):
        self.folder, self.metrics = folder, metrics

    def rows(self, kind, split):
        return pq.ParquetFile(self.folder / kind / f"{split}.parquet").read().to_pylist()

    def dropped(self):
        return [json.loads(line) for line in (self.folder / "dropped.jsonl").read_bytes().splitlines()]

    def openings(self, split, kinds=None):
        """The first turn of every row on one side."""
        rows = [row for kind in kinds or self.metrics for row in self.rows(kind, split)]
        return {(row.get("messages") or row["prompt"] or row["chosen"])[0]["content"] for row in rows}


@pytest.fixture
def prepare(tmp_path):
    numbers = itertools.count()

    def prepare(fraction=0.3, max_dropped=None, **settings):
        home = tmp_path / str(next(numbers))
        home.mkdir()
        for name, rows in settings.items():
            (home / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        sources = {name: [open_source(str(home / f"{name}.jsonl"))] for name in settings}
        return Prepared(home / "out", prepare_data(sources, fraction, home / "out", max_dropped=max_dropped))

    return prepare


def questions(numbers):
    return [f"question {number}" for number in numbers]


def completions(prompts):
    return [{"prompt": prompt, "completion": "yes"} for prompt in prompts]


def pairs(prompts):
    return [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in prompts]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def hashed_below(fraction, texts):
    return {text for text in texts if int(hashlib.sha256(text.encode()).hexdigest(), 16) / 2**256 < fraction}


@pytest.mark.invariant(number=9)
def test_no_prompt_is_on_both_sides_in_any_kind_this_week_or_a_later_one(prepare):
    weeks = [
        prepare(instructions=completions(questions(range(100))), preferences=pairs(questions(range(50, 150)))),
        prepare(
            instructions=completions(questions(range(300, 0, -1))),
            preferences=pairs(questions(range(0, 300, 2))),
            prompts=[{"prompt": prompt} for prompt in questions(range(100, 400))],
        ),
    ]
    train, heldout = (weeks[0].openings(split) | weeks[1].openings(split) for split in ("train", "heldout"))
    assert heldout == hashed_below(0.3, questions(range(400)))
    assert train == set(questions(range(400))) - heldout


@pytest.mark.invariant(number=9)
def test_a_prompt_keeps_its_side_in_another_spelling_and_in_a_longer_conversation(prepare):
    prompts = [f"caf\u00e9 {number}" for number in range(60)]
    respelled = [f"  \uff23AFE\u0301\u00a0\n{number} " for number in range(60)]
    longer = [{"messages": chat(prompt, "yes", "why?", "so"), "system": "Be brief."} for prompt in prompts]
    prepared = prepare(preferences=pairs(respelled), instructions=longer)
    expected = hashed_below(0.3, prompts)
    assert {row["messages"][1]["content"] for row in prepared.rows("instructions", "heldout")} == expected
    assert prepared.openings("heldout", ["preferences"]) == {respelled[prompts.index(each)] for each in expected}


@pytest.mark.invariant(number=9)
def test_a_row_with_no_prompt_is_split_by_its_replies(prepare):
    rows = [{"chosen": f"good {number}", "rejected": f"bad {number}"} for number in range(100)]
    swapped = [{"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    prepared = prepare(preferences=rows + swapped, instructions=rows)
    expected = [key.split("\n") for key in hashed_below(0.3, [f"bad {n}\ngood {n}" for n in range(100)])]
    assert prepared.openings("heldout", ["preferences"]) == {reply for both in expected for reply in both}
    assert prepared.openings("heldout", ["instructions"]) == {good for _, good in expected}
    assert list(prepared.metrics) == ["instructions", "preferences"]


@pytest.mark.invariant(number=9)
def test_the_users_own_heldout_prompts_are_removed_from_training_in_every_kind(prepare):
    prepared = prepare(
        fraction=0,
        max_dropped=1,
        instructions=completions(["a", "B ", "c", "d"]),
        preferences=pairs(["a", "b", "c"]),
        heldout_preferences=[*pairs(["b"]), {"prompt": "d", "chosen": "same", "rejected": "same"}],
        heldout_prompts=[{"prompt": "c"}],
    )
    assert (prepared.openings("train"), prepared.openings("heldout", ["prompts"])) == ({"a"}, {"b", "c"})
    assert prepared.metrics == {
        "instructions": {"read": 4, "train": 1, "heldout": 0, "dropped": {"heldout_overlap": 3}},
        "preferences": {"read": 5, "train": 1, "heldout": 1, "dropped": {"heldout_overlap": 2, "identical_sides": 1}},
        "prompts": {"read": 4, "train": 1, "heldout": 2, "dropped": {"duplicate": 1}},
    }


def test_derived_prompts_are_those_of_the_matching_splits_once_each(prepare):
    prepared = prepare(instructions=completions(questions(range(30))), preferences=pairs(questions(range(20, 50))))
    for split in ("train", "heldout"):
        found = [row["prompt"][0]["content"] for row in prepared.rows("prompts", split)]
        assert sorted(found) == sorted(prepared.openings(split, ["instructions", "preferences"]))


def test_given_prompts_are_not_mixed_with_derived_ones(prepare):
    prepared = prepare(0, instructions=completions(["a"]), prompts=[{"prompt": "b"}])
    assert prepared.rows("prompts", "train") == [{"prompt": chat("b")}]
    assert prepared.rows("prompts", "heldout") == []


def test_dropped_rows_are_counted_and_listed_with_their_places(prepare):
    rows = [*completions(["a", "a"]), {"prompt": "b", "completion": ""}, {"messages": chat("a", "yes")}]
    prepared = prepare(0, instructions=rows)
    dropped = {"duplicate": 2, "empty_reply": 1}
    assert prepared.metrics["instructions"] == {"read": 4, "train": 1, "heldout": 0, "dropped": dropped}
    source = {"kind": "instructions", "source": str(prepared.folder.parent / "instructions.jsonl")}
    assert prepared.dropped() == [
        source | {"place": "instructions.jsonl, line 2", "reason": "duplicate"},
        source | {"place": "instructions.jsonl, line 3", "reason": "empty_reply", "row": rows[2]},
        source | {"place": "instructions.jsonl, line 4", "reason": "duplicate"},
    ]


@pytest.mark.parametrize(
    ("content", "listed"),
    [
        (b'{"prompt": "b\\ud83d", "x": NaN}\n{"prompt": "a"}\n', {"prompt": "b\ud83d", "x": "NaN"}),
        (b'{"prompt": "b",}\n{"prompt": "a"}\n', '{"prompt": "b",}'),
        (saving.workbook(Data=[["prompt"], [datetime.datetime(2024, 2, 1)], ["a"]]), {"prompt": "2024-02-01 00:00:00"}),
        (saving.parquet([{"prompt": "", "x": b"1"}, {"prompt": "a"}]), {"prompt": "", "x": "b'1'"}),
    ],
    ids=["surrogate", "broken", "date", "bytes"],
)
def test_a_dropped_row_is_listed_whatever_it_holds(tmp_path, content, listed):
    (tmp_path / "rows").write_bytes(content)
    metrics = prepare_data({"prompts": [open_source(str(tmp_path / "rows"))]}, 0, tmp_path, max_dropped=0.5)
    assert [entry["row"] for entry in Prepared(tmp_path, metrics).dropped()] == [listed]
    assert metrics["prompts"]["train"] == 1


def losing(count, **change):
    """Twenty pairs, of which some are changed."""
    return [row | change if number < count else row for number, row in enumerate(pairs(questions(range(20))))]


@pytest.mark.parametrize(("share", "most"), [(None, 5), (0, 0), (0.1, 2), (0.9, 18)])
def test_a_source_may_lose_the_share_that_is_set_and_no_more(prepare, share, most):
    assert prepare(0, share, preferences=losing(most, chosen="")).metrics["preferences"]["train"] == 20 - most
    with pytest.raises(InputError, match=rf"loses {most + 1} of its 20 .*empty_reply \(first at .*line 1\).*--max-dro"):
        prepare(0, share, preferences=losing(most + 1, chosen=""))


def test_ties_count_only_against_a_share_that_the_user_has_set(prepare):
    tied = losing(15, score_chosen=3, score_rejected=3)
    assert prepare(preferences=tied).metrics["preferences"]["dropped"] == {"tie": 15}
    with pytest.raises(InputError, match="loses 15 of its 20"):
        prepare(max_dropped=0.5, preferences=tied)


def test_the_same_rows_give_the_same_bytes_from_any_format(prepare, tmp_path):
    first = prepare(instructions=completions(questions(range(40))))
    table = "Prompt;Completion\r\n" + "".join(f"{prompt};yes\r\n" for prompt in questions([*range(40), 0]))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table.encode("utf-16")))
    sources = {"instructions": [open_source(str(tmp_path / "a.csv.gz"))], "prompts": []}
    prepare_data(sources, 0.3, tmp_path / "again")
    for name in itertools.product(("instructions", "prompts"), ("train.parquet", "heldout.parquet")):
        assert first.folder.joinpath(*name).read_bytes() == tmp_path.joinpath("again", *name).read_bytes()


def test_a_setting_with_no_usable_row_is_an_error_that_gives_the_reasons(prepare):
    useless = [{"prompt": "a", "chosen": "same", "rejected": "same"}] * 2
    with pytest.raises(InputError, match=r"no usable preferences .* 2 identical_sides \(first at heldout_pre.*line 1"):
        prepare(preferences=pairs(["b"]), heldout_preferences=useless)
    with pytest.raises(InputError, match=r"no usable prompts .* no rows"):
        prepare(prompts=[])


@pytest.mark.parametrize(("fraction", "notice"), [(1e-9, "are held out"), (1 - 1e-9, "are left to train on")])
def test_an_empty_side_is_reported(prepare, capfd, fraction, notice):
    prepare(fraction, prompts=[{"prompt": "a"}])
    assert f"No prompts {notice}" in capfd.readouterr().err


@pytest.mark.parametrize("failing", [1, 3])
def test_a_write_that_fails_is_never_passed_over(prepare, monkeypatch, failing):
    write, calls = pq.ParquetWriter.write_table, itertools.count(1)

    def write_table(writer, table):
        if next(calls) == failing:
            raise OSError("No space left on device")
        write(writer, table)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", write_table)
    with pytest.raises(OSError, match="No space left"):
        prepare(0, prompts=[{"prompt": f"{number} " + "x" * (1 << 20)} for number in range(3)])


def test_rows_are_never_all_in_memory(prepare, tmp_path):
    prepare(prompts=[{"prompt": "Loads the libraries."}])
    (tmp_path / "large.json").write_text(json.dumps(pairs(f"{number} " + "x" * 50_000 for number in range(800))))
    sources = {"preferences": [open_source(str(tmp_path / "large.json"))]}
    tracemalloc.start()
    try:
        metrics = prepare_data(sources, 0, tmp_path / "large")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert metrics["preferences"]["train"] == 800
    assert peak < (tmp_path / "large.json").stat().st_size / 2


def test_preparation_loads_no_model_library_and_finding_a_source_no_large_one():
    script = """
import sys, kfp_rlhf.trainer.data.sources
print(*{"boto3", "datasets", "huggingface_hub", "pyarrow", "requests"} & set(sys.modules))
import kfp_rlhf.trainer.data.prepare
print(*{"torch", "transformers"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
