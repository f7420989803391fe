"""Stream the rows of a JSON file: one array, or values one after another, as in JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from kfp_rlhf.trainer.errors import InputError, first_line

_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\s\ufeff]")  # Files that were joined have a byte-order mark at each seam.


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def json_rows(name: str, text: TextIO) -> Iterator[tuple[int, Any]]:
    """Each row, after the number of the line on which it starts."""
    cursor = _Cursor(name, text)
    if cursor.peek() == "[" and not cursor.at_list_on_a_line():
        yield from _array(cursor)
    else:
        while cursor.peek():
            yield cursor.line, cursor.value()


def _array(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    cursor.skip("[")
    while not cursor.skip("]"):
        if not cursor.peek():
            raise cursor.broken("the file ends before its array does")
        yield cursor.line, cursor.value()
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise cursor.broken("a comma is missing between two rows")
    if cursor.peek():
        raise cursor.broken("there is more text after the end of the array")


class _Cursor:
    """A position in a text, of which only a window is in memory."""

    def __init__(self, name: str, text: TextIO) -> None:
        self.name, self.text = name, text
        self.window, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it. At the end it is empty."""
        while not (found := _CONTENT.search(self.window, self.at)):
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.window, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only a fault on the window's last line can be the window's own.
                if self.window.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self.broken(self._explain(error)) from None
            except ValueError as error:
                raise self.broken(first_line(error)) from None
            except RecursionError:
                raise self.broken("it is nested too deeply") from None
            else:
                self._move(end)
                return value

    def at_list_on_a_line(self) -> bool:
        """Whether a list here is the first of several rows, and not the array that holds them all."""
        line, _, rest = self.window[self.at :].partition("\n")
        try:
            DECODER.decode(line)
        except (ValueError, RecursionError):
            return False
        return rest.lstrip().startswith("[")

    def broken(self, fault: str) -> InputError:
        return InputError(f"{self.name}, line {self.line}: this is not valid JSON: {fault}. Mend or remove the row.")

    def _explain(self, error: json.JSONDecodeError) -> str:
        before = self.window[max(self.at, error.pos - 30) : error.pos].strip()
        fault = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"{fault[0].lower()}{fault[1:]}" + (f" after {before!r}" if before else "")

    def _move(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        # Doubling keeps the work on a very long row in proportion to its length.
        more = self.text.read(max(_CHUNK, len(self.window) - self.at))
        if more:
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)
