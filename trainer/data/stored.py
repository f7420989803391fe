"""How a record stands in a Parquet file. Data that has only text has no columns or fields for anything else."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from kfp_rlhf.trainer.data.records import Record

TOOLS = "tools"

_TEXT = [("role", pa.string()), ("content", pa.string())]
_FUNCTION = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_CALL = pa.struct([("id", pa.string()), ("type", pa.string()), ("function", _FUNCTION)])
_MORE = [
    ("reasoning_content", pa.string()),
    ("tool_calls", pa.list_(_CALL)),
    ("tool_call_id", pa.string()),
    ("name", pa.string()),
]


def schema_of(columns: Sequence[str], only_text: bool) -> pa.Schema:
    conversation = pa.list_(pa.struct(_TEXT if only_text else _TEXT + _MORE))
    return pa.schema([(column, conversation) for column in columns] + [(TOOLS, pa.json_())] * (not only_text))


def is_only_text(record: Record) -> bool:
    return all(len(turn) == len(_TEXT) for turns in record.values() for turn in turns)


def to_row(record: Record) -> dict[str, Any]:
    """Arguments are JSON text, as in OpenAI's format, and the tools are a column."""
    row: dict[str, Any] = {
        column: [_with_arguments(turn, lambda given: json.dumps(given, ensure_ascii=False)) for turn in turns]
        for column, turns in record.items()
    }
    first = next(iter(record.values()))
    if first and TOOLS in first[0]:
        row[TOOLS] = json.dumps(first[0][TOOLS], ensure_ascii=False)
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
