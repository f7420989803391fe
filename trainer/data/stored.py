"""How a record stands in a Parquet file. Data that has only text has no columns or fields for anything else.

A turn has a `role` and a `content`. If any row of a kind has reasoning, tools or weights, all its turns also have
`weight`, `reasoning_content`, `tool_calls`, `tool_call_id` and `name`, and its files have a JSON column `tools`.
"""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from kfp_rlhf.trainer.config.kinds import Kind
from kfp_rlhf.trainer.data.records import Record

TOOLS = "tools"

_as_json = json.JSONEncoder(ensure_ascii=False).encode
_TEXT = [("role", pa.string()), ("content", pa.string())]
_FUNCTION = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_CALL = pa.struct([("id", pa.string()), ("type", pa.string()), ("function", _FUNCTION)])
_MORE = [
    ("reasoning_content", pa.string()),
    ("tool_calls", pa.list_(_CALL)),
    ("tool_call_id", pa.string()),
    ("name", pa.string()),
    ("weight", pa.int8()),
]


def schema_of(kind: Kind, only_text: bool) -> pa.Schema:
    conversation = pa.list_(pa.struct(_TEXT if only_text else _TEXT + _MORE))
    columns = [(name, conversation) for name in kind.columns] + [(name, pa.bool_()) for name in kind.flags]
    return pa.schema(columns + [(TOOLS, pa.json_())] * (not only_text))


def to_row(record: Record, columns: Sequence[str]) -> dict[str, Any]:
    """Arguments are JSON text, as in OpenAI's format, and the tools are a column."""
    row = record | {
        column: [_with_arguments(turn, _as_json) if "tool_calls" in turn else turn for turn in record[column]]
        for column in columns
    }
    first = record[columns[0]]
    if first and TOOLS in first[0]:
        row[TOOLS] = _as_json(first[0][TOOLS])
    return row


def from_row(row: dict[str, Any], columns: Sequence[str]) -> Record:
    if TOOLS not in row:
        return row
    for column in columns:
        row[column] = [_with_arguments(_filled(turn), json.loads) for turn in row[column]]
    if tools := row.pop(TOOLS):
        row[columns[0]][0][TOOLS] = json.loads(tools)
    return row


def _with_arguments(turn: dict[str, Any], convert: Any) -> dict[str, Any]:
    calls = [
        _filled(call) | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
