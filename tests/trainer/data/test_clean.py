import csv
import gzip
import json
import re

import pytest

from kfp_rlhf.trainer.data.clean import detect_kind, read_rows
from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
ASK, GOOD, BAD = user("Sky?"), assistant("Blue."), assistant("Green.")
HH = "\n\nHuman: Sky?\n\nAssistant:"


@pytest.fixture
def source(tmp_path):
    def source(*rows):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return open_source(str(tmp_path / "a.jsonl"))

    return source


def outcomes(source, kind):
    return [row.record or row.dropped for row in read_rows(source, kind)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Green."},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Sky?", "chosen": GOOD, "rejected": BAD},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD], "source": "web"},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Sky? ", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"chosen": f"{HH} Blue.", "rejected": f"{HH} Green."},
        {"prompt": HH, "chosen": " Blue.", "rejected": " Green."},
        {"prompt": HH, "chosen": f"{HH} Blue.", "rejected": f"{HH} Green."},
    ],
)
def test_every_shape_of_a_pair_gives_the_same_record_of_each_kind(source, row):
    assert detect_kind(source(row)) == "preferences"
    assert outcomes(source(row), "preferences") == [{"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}]
    assert outcomes(source(row), "instructions") == [{"messages": [ASK, GOOD]}]
    assert outcomes(source(row), "prompts") == [{"prompt": [ASK]}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, ASK, GOOD], "category": "nature", "tools": []},
        {"messages": [SYSTEM, {"Role": "User", "Content": "Sky?", "name": "Ann"}, GOOD], "system": "Be brief."},
        {"messages": [ASK, GOOD], "system": "Be brief."},
        {"prompt": "Sky?", "completion": "Blue.", "system": "Be brief.", "input": ""},
        {"prompt": [SYSTEM, ASK], "completion": [GOOD]},
        {"prompt": [SYSTEM, ASK], "completion": "Blue."},
    ],
)
def test_every_shape_of_an_instruction_gives_the_same_record(source, row):
    assert detect_kind(source(row)) == "instructions"
    assert outcomes(source(row), "instructions") == [{"messages": [SYSTEM, ASK, GOOD]}]
    assert outcomes(source(row), "prompts") == [{"prompt": [SYSTEM, ASK]}]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_stored_as_text_in_a_table_are_read_as_messages(tmp_path, write):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [["prompt", "completion"], [write([ASK]), write([GOOD])], [write([ASK])[:-1], "Blue."]]
        csv.writer(file).writerows(rows)
    found = outcomes(open_source(str(tmp_path / "a.csv")), "instructions")
    assert found == [{"messages": [ASK, GOOD]}, "malformed_messages"]


def test_text_stays_as_typed(source):
    row = {"prompt": " Human: list it\n", "completion": ' [{"role": "admin"}] '}
    expected = [user(" Human: list it\n"), assistant(' [{"role": "admin"}] ')]
    assert outcomes(source(row), "instructions") == [{"messages": expected}]


def test_a_transcript_loses_only_the_spaces_of_its_syntax(source):
    [record] = outcomes(source({"prompt": "\n\nHuman:  Hi \n\nAssistant: Yes?\n" + HH}), "prompts")
    assert record == {"prompt": [user(" Hi "), assistant("Yes?\n"), ASK]}


@pytest.mark.parametrize("prompt", [{}, {"prompt": ""}, {"prompt": None}, {"prompt": []}])
def test_a_pair_may_have_no_prompt(source, prompt):
    pairs = source({**prompt, "chosen": "Blue.", "rejected": "Green."})
    assert outcomes(pairs, "preferences") == [{"prompt": [], "chosen": [GOOD], "rejected": [BAD]}]
    assert outcomes(pairs, "instructions") == [{"messages": [GOOD]}]
    assert outcomes(pairs, "prompts") == ["empty_prompt"]


@pytest.mark.parametrize(
    ("reason", "row"),
    [
        ("empty_reply", {"prompt": "Sky?", "completion": " \n"}),
        ("empty_reply", {"prompt": "Sky?", "completion": None}),
        ("empty_reply", {"messages": [ASK]}),
        ("empty_reply", {"messages": []}),
        ("empty_reply", {"chosen": f"{HH} Blue.", "rejected": f"{HH} "}),
        ("empty_prompt", {"messages": [SYSTEM, GOOD]}),
        ("empty_turn", {"messages": [user(""), GOOD]}),
        ("identical_sides", {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Blue."}),
        ("different_prompts", {"chosen": [ASK, GOOD], "rejected": [user("Grass?"), BAD]}),
        ("prompt_mismatch", {"prompt": "Grass?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}),
        ("turns_do_not_alternate", {"messages": [ASK, ASK, GOOD]}),
        ("turns_do_not_alternate", {"messages": [GOOD, ASK, GOOD]}),
        ("turns_do_not_alternate", {"messages": [SYSTEM, ASK, GOOD], "system": "Be long."}),
        ("not_text", {"prompt": "Sum?", "completion": 42}),
        ("not_text", {"prompt": float("nan"), "completion": "Blue."}),
        ("not_text", {"messages": [user([{"type": "text", "text": "Sky?"}]), GOOD]}),
        ("invalid_unicode", {"prompt": "Sky?", "completion": "Blue \ud83d"}),
        ("unknown_role", {"messages": [{"role": "critic", "content": "Sky?"}, GOOD]}),
        ("malformed_messages", {"messages": ["Sky?", "Blue."]}),
        ("malformed_messages", {"messages": "Sky?"}),
        ("tool_calls", {"messages": [ASK, {**GOOD, "tool_calls": [{"id": "1"}]}]}),
        ("tool_calls", {"messages": [ASK, {"role": "tool", "content": "470 nm"}, GOOD]}),
        ("tool_calls", {"messages": [ASK, GOOD], "tools": [{"name": "look"}]}),
        ("weighted_turn", {"messages": [ASK, {**BAD, "weight": 0}]}),
    ],
)
def test_an_unusable_row_is_dropped_with_its_reason(source, reason, row):
    [found] = read_rows(source(row), "preferences" if "chosen" in row else "instructions")
    assert (found.place, found.record, found.dropped) == ("a.jsonl, line 1", None, reason)


def test_a_row_that_lacks_a_column_of_the_rows_before_it_is_dropped(source):
    rows = source({"prompt": "Sky?", "completion": "Blue."}, {"prompt": "Grass?"})
    assert outcomes(rows, "instructions") == [{"messages": [ASK, GOOD]}, "missing_column"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Sky?", "reply": "Blue."}, "found: 'prompt', 'reply'. Shapes accepted: .*completion; messages\\."),
        ({"prompt": "Sum these", "input": "1 2", "completion": "3"}, "the column 'input' may change"),
        ({"prompt": "Sky?", "completion": "Green.", "label": False}, "the column 'label' may change"),
        ({"frage": "Sky?", "chosen": "Blue.", "rejected": "Green."}, r"may be in another column \(frage\)"),
        ({"messages": [ASK], "completion": "Blue."}, "'messages' and 'completion'"),
        ({"prompt": "Sky?", "messages": [ASK, BAD], "completion": "Blue."}, "both 'messages' and 'completion'"),
    ],
)
def test_a_row_whose_meaning_is_in_doubt_is_refused(source, row, message):
    with pytest.raises(InputError, match=rf"^a\.jsonl, line 2: .*{message}"):
        outcomes(source({"prompt": "Hi", "completion": "Hello"}, row), "instructions")


def test_the_kind_of_an_empty_or_unknown_file_is_not_guessed(source):
    assert detect_kind(source({"prompt": "Sky?", "topic": "nature"})) == "prompts"
    with pytest.raises(InputError, match="holds no rows"):
        detect_kind(source())
    with pytest.raises(InputError, match="Columns found: 'text'"):
        detect_kind(source({"text": "Sky?"}))


def first_row(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        if path.suffix == ".csv":
            return next(csv.DictReader(file))
        return json.load(file)[0] if path.suffix == ".json" else json.loads(next(file))


def as_texts(row):
    turns = {"prompt": user, "chosen": assistant, "rejected": assistant}
    return {name: [turns[name](row[name])] for name in turns if name in row}


def as_completion(row):
    return {"messages": [user(row["prompt"]), assistant(row["completion"])]}


def as_messages(row):
    return {"messages": row["messages"]}


def as_whole_sides(row):
    return {"prompt": [user(row["prompt"])], "chosen": row["chosen"][1:], "rejected": row["rejected"][1:]}


@pytest.mark.parametrize(
    ("name", "kind", "count", "expected"),
    [
        ("awesome-chatgpt-prompts/prompts.csv", "prompts", 163, as_texts),
        ("dolly/messages-train.jsonl", "instructions", 400, as_messages),
        ("dolly/messages-valid.jsonl", "instructions", 50, as_messages),
        ("openai-format/chat_validation.jsonl", "instructions", 50, as_messages),
        ("self-instruct/common_gen_Put_together.jsonl", "instructions", 200, as_completion),
        ("trl-standard/dpo_3_column_dataset.json", "preferences", 22, as_texts),
        ("ultrafeedback/dummy_dpo.jsonl", "preferences", 16, as_whole_sides),
    ],
)
def test_real_files_are_read_whole(assets, name, kind, count, expected):
    path = assets / "data" / name
    assert detect_kind(open_source(str(path))) == kind
    rows = list(read_rows(open_source(str(path)), kind))
    assert [row.dropped for row in rows] == [None] * count
    assert rows[0].record == expected(first_row(path))


def is_sound(pair):
    (prompt, _, chosen), (other, _, rejected) = (pair[side].rpartition("\n\nAssistant:") for side in pair)
    speakers = "".join(re.findall(r"\n\n(H(?=uman:)|A(?=ssistant:))", prompt))
    alternates = "HH" not in speakers and "AA" not in speakers and speakers.endswith("H")
    return prompt == other and alternates and chosen != rejected and bool(chosen.strip() and rejected.strip())


@pytest.mark.parametrize(("name", "count"), [("base", 2354), ("rejection-sampled", 2749)])
def test_real_hh_pairs_can_be_written_back_as_their_transcripts(assets, name, count):
    path = assets / f"data/hh-rlhf-helpful/helpful-{name}-test.jsonl.gz"
    originals = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    rows = list(read_rows(open_source(str(path)), "preferences"))
    assert len(rows) == count
    assert [row.record is not None for row in rows] == list(map(is_sound, originals))
    speakers = {"user": "Human", "assistant": "Assistant"}
    for row, original in zip(rows, originals, strict=True):
        for side in ("chosen", "rejected") if row.record else ():
            turns = row.record["prompt"] + row.record[side]
            assert "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in turns) == original[side]
