"""Tools, calls, results and reasoning, from raw rows to prepared data and back."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kfp_rlhf.trainer.data import PreparedData
from kfp_rlhf.trainer.data.clean import read_rows
from tests import stages, tiny
from tests.tiny import call, result, tool, turns

TOOL, CALL = tool("tide", port="string", days="integer"), call("tide", port="007", days=2)
ASK, SAY = turns("When?", "At noon.")
CALLING = {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]}
EXPECTED = [ASK | {"tools": [TOOL]}, CALLING, result('{"hour": 12}'), SAY]
ARGUMENTS = '{"port": "007", "days": 2}'
OPENAI_CALL = CALL | {"function": {"name": "tide", "arguments": ARGUMENTS}}


def said(speaker, value):
    return {"from": speaker, "value": value}


def prepared(folder, kind="instructions", **sources):
    return PreparedData(stages.run("prepare", folder / "out", heldout_fraction=0, **sources), [kind])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, CALLING, result({"hour": 12}), SAY], "tools": [TOOL]},
        {"prompt": [ASK, CALLING, EXPECTED[2]], "completion": [SAY], "tools": json.dumps([TOOL])},
        {
            "messages": [ASK, {"role": "assistant", "thinking": "Look.", "tool_calls": [OPENAI_CALL]}, *EXPECTED[2:]],
            "functions": [TOOL["function"]],
        },
        {
            "messages": [
                ASK,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Look."},
                        {"type": "tool_use", "id": CALL["id"], "name": "tide", "input": json.loads(ARGUMENTS)},
                    ],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": CALL["id"], "content": '{"hour": 12}'}],
                },
                SAY,
            ],
            "tools": [{"name": "tide", "description": "About tide", "input_schema": TOOL["function"]["parameters"]}],
        },
    ],
    ids=["TRL", "a completion", "OpenAI", "Anthropic"],
)
def test_each_format_gives_the_same_record(source, row):
    [found] = read_rows(source(row), "instructions")
    assert found.record == {"messages": EXPECTED}


def test_turns_that_are_only_calls_join_the_reply_before_them(source):
    calls = [said("function_call", json.dumps({"name": name, "arguments": {}})) for name in "ab"]
    row = {"conversations": [said("human", "When?"), said("gpt", "Wait."), *calls]}
    [found] = read_rows(source(row), "instructions")
    _, reply = found.record["messages"]
    assert (reply["content"], [each["function"]["name"] for each in reply["tool_calls"]]) == ("Wait.", ["a", "b"])


def test_rows_with_tools_among_plain_ones_come_back_as_they_were(tmp_path):
    rows = [{"messages": turns("a", "b")}, {"messages": [ASK, *EXPECTED[1:]], "tools": [TOOL], "shop": 3}]
    data = prepared(
        tmp_path, instructions=tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"messages": turns("c", "d")}])
    )
    assert [row["messages"] for row in data.records("instructions", "train")] == [
        turns("a", "b"),
        EXPECTED,
        turns("c", "d"),
    ]
    # A model is asked both for the call and for what it makes of the result.
    asked = [{"prompt": EXPECTED[:end], "columns": {"shop": 3}} for end in (1, 3)]
    assert list(data.records("prompts", "train")) == [{"prompt": turns("a")}, *asked, {"prompt": turns("c")}]
    stored = pq.read_table(tmp_path / "out" / "instructions" / "train.parquet").to_pylist()[1]
    assert (json.loads(stored["tools"]), stored["messages"][1]["tool_calls"]) == ([TOOL], [OPENAI_CALL])

    again = prepared(tmp_path / "again", instructions=tmp_path / "out" / "instructions" / "train.parquet")
    assert list(again.records("instructions", "train")) == list(data.records("instructions", "train"))


def test_the_keys_that_parquet_adds_to_each_tool_and_call_are_left_out(tmp_path):
    offered = [TOOL, tool("clock", zone="string")]
    calls = [CALL, call("clock", zone="UTC")]
    rows = [
        {"messages": [ASK, {"role": "assistant", "content": "", "tool_calls": [each]}], "tools": [one]}
        for each, one in zip(calls, offered, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = [
        row["messages"]
        for row in prepared(tmp_path, instructions=tmp_path / "a.parquet").records("instructions", "train")
    ]
    assert [(asked["tools"], reply["tool_calls"]) for asked, reply in found] == [
        ([TOOL], [CALL]),
        (offered[1:], calls[1:]),
    ]


def test_a_pair_may_prefer_a_call_to_words(tmp_path):
    row = {"prompt": [ASK], "chosen": [CALLING], "rejected": [SAY], "tools": [TOOL]}
    data = prepared(tmp_path, "preferences", preferences=tiny.write_rows(tmp_path / "a.jsonl", [row]))
    assert list(data.records("preferences", "train")) == [
        {"prompt": EXPECTED[:1], "chosen": [CALLING], "rejected": [SAY]}
    ]


def test_real_tool_calls_prepare_without_loss(assets, tmp_path):
    path = assets / "data" / "llama-factory" / "glaive_toolcall_en_demo.head50.json"
    raw = {
        json.dumps(
            [
                json.loads(row["tools"]),
                *(json.loads(t["value"]) if t["from"] == "function_call" else t["value"] for t in row["conversations"]),
            ]
        )
        for row in json.loads(path.read_text())
    }
    ours = {
        json.dumps(
            [
                [each["function"] for each in row["messages"][0].get("tools", [])],
                *(t["tool_calls"][0]["function"] if "tool_calls" in t else t["content"] for t in row["messages"]),
            ]
        )
        for row in prepared(tmp_path, instructions=path).records("instructions", "train")
    }
    assert (ours, len(ours)) == (raw, 49)
