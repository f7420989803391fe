"""Stream the rows of a JSON file: one array, or values one after another, as in JSON Lines."""

import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from kfp_rlhf.trainer.config.columns import column_name
from kfp_rlhf.trainer.data.readers.json_cursor import Cursor, Invalid
from kfp_rlhf.trainer.data.records import Broken
from kfp_rlhf.trainer.errors import InputError

_ROW_START = re.compile(r'\{|\[\{ *"(role|from|content|value)"', re.IGNORECASE)
_ROW_END = re.compile(r"[ \t]*+,?[ \t]*+(?=[\n{\[\ufeff]|\Z)")


def json_rows(name: str, text: TextIO, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Each row, after the number of the line on which it starts. `known` columns tell a row from a message."""
    cursor = Cursor(name, text)
    try:
        yield from _array(cursor) if cursor.peek() == "[" and not _at_messages(cursor, known) else _sequence(cursor)
    except Invalid as fault:
        raise InputError(f"{cursor.place}: this is not valid JSON: {fault}. Mend or remove the row.") from None


def _at_messages(cursor: Cursor, known: Collection[str]) -> bool:
    """Whether the list here is a conversation, and not the array that holds all rows."""
    try:
        first, _ = cursor.decode(after="[")
    except Invalid:
        return False
    keys = set(map(column_name, first)) if isinstance(first, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value"}) and keys.isdisjoint(known)


def _array(cursor: Cursor) -> Iterator[tuple[int, Any]]:
    cursor.skip("[")
    while not cursor.skip("]"):
        if not cursor.peek():
            raise Invalid("the file ends before its array does")
        row, end = cursor.decode()
        yield cursor.line, row
        cursor.move(end)
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise Invalid("a comma is missing between two rows")
    if cursor.peek():
        raise Invalid("there is more text after the end of the array")


def _sequence(cursor: Cursor) -> Iterator[tuple[int, Any]]:
    """Where each row has a line of its own, a broken one leaves the others whole."""
    one_a_line = False
    while cursor.peek():
        line = cursor.line
        try:
            row, end = cursor.decode()
            if not (row_end := _ROW_END.match(cursor.window, end)):
                raise Invalid("there is more text after the row")
        except Invalid as fault:
            end = cursor.end_of_line()
            if end < 0:
                raise Invalid(f"{fault}, and the file ends there, as if it were cut short") from None
            if not one_a_line and not _ROW_START.match(cursor.window, end + 1):
                raise
            row = Broken(f"not valid JSON: {fault}", cursor.window[cursor.at : end])
            cursor.move(end)
        else:
            cursor.move(row_end.end())
            one_a_line = cursor.line == line
        yield line, row
