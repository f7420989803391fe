"""Bounds on raw data. They are far above real data, and keep a wrong file from taking all memory or all day."""

import re
from typing import Any

from kfp_rlhf.trainer.data.records import RowError
from kfp_rlhf.trainer.errors import InputError

ROW_SIZE = 16 << 20  # Characters, or bytes in Parquet.
VALUES = 1_000_000  # In one row, at every level.
LITERAL_SIZE = 250_000  # Characters outside quotes, in a list as Python prints it. Parsing one takes 500 bytes.
COLUMNS = 16_384  # As in Excel.
KEPT_COLUMNS = 256  # Beside the prompts. Each has a cell in every row, even if only one row fills it.
KEPT_NAME_SIZE = 200  # Characters in the name of such a column, which every row group repeats.
NESTING = 64
TURNS = 10_000
REPLIES = 64  # To one prompt. The pairs grow with the square of it.
EXPANDED_SIZE = 1 << 30  # A row's size, times the pairs or the instances that it gives.
VALUE_SIZE = 64  # What a value adds to that size, beside its text.

ROWS = 1_000_000  # Any file may hold this many rows,
ROWS_PER_BYTE = 4  # and this many more for each of its bytes,
MOST_ROWS = 100_000_000  # up to this many.
UNPACKED_SIZE = 256 << 20  # Any compressed file may hold this many bytes,
UNPACKED_RATIO = 2000  # and this many more for each of its own. So may any file's pairs and instances.
GZIP_RATIO = 500  # gzip packs nothing by more than 1,032.

PARQUET_MEMORY = 512 << 20  # Decoding a row may take this many bytes,
PARQUET_MEMORY_RATIO = 20  # and this many more for each of the file's, whose pages are unpacked whole.
WORKBOOK_SIZE = 1 << 30  # Unpacked. A workbook's texts are all in memory at once.
WORKBOOK_ELEMENTS = 250_000  # In one row. Outside the rows, this many and one for each byte of the file.

DOWNLOAD_SIZE = 16 << 30
DOWNLOAD_RATE = 1024  # Bytes a second. A slower server is out of order.
REDIRECTS = 30

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Budget:
    """Counts the rows and the bytes that a file gives, against limits that depend on its size."""

    def __init__(self, name: str, packed: int) -> None:
        self.name, self.packed = name, packed
        self.rows = self.unpacked = self.expanded = 0
        self._most_rows = min(MOST_ROWS, ROWS + ROWS_PER_BYTE * packed)

    def add_rows(self, count: int) -> None:
        self.rows += count
        if self.rows > self._most_rows:
            raise InputError(
                f"{self.name} has more rows than the limit: {ROWS:,} and {ROWS_PER_BYTE} for each of its bytes, up to "
                f"{MOST_ROWS:,}. Remove its blank and repeated rows, or split it into several files."
            )

    def add_unpacked(self, size: int, values: int = 0) -> None:
        """Each value counts as 8 bytes, since even an empty one takes time and a pointer."""
        self.unpacked += size + 8 * values
        check_unpacked(self.name, self.packed, self.unpacked, UNPACKED_RATIO)

    def add_expanded(self, size: int) -> None:
        self.expanded += size
        if self.expanded > UNPACKED_SIZE + UNPACKED_RATIO * self.packed:
            raise InputError(
                f"The pairs or instances of {self.name} repeat more text than the limit: {UNPACKED_SIZE >> 20} MiB and "
                f"{UNPACKED_RATIO:,} times the size as stored. Give fewer of them for each prompt, or less text."
            )


def check_unpacked(name: str, packed: int, unpacked: int, ratio: int) -> None:
    if unpacked > UNPACKED_SIZE + ratio * packed:
        raise InputError(
            f"{name} unpacks to more than the limit: {UNPACKED_SIZE >> 20} MiB and {ratio:,} times its own "
            "size. If that is what it should hold, give it as JSONL or CSV that is not compressed."
        )


def check_row_size(place: str, size: int) -> None:
    if size > ROW_SIZE:
        raise InputError(
            f"{place}: the row is longer than the limit of {ROW_SIZE:,} characters. "
            "Look for a quote or a bracket that is not closed, or for many rows that are written as one."
        )


def check_columns(place: str, count: int) -> None:
    if count > COLUMNS:
        raise InputError(f"{place}: there are more columns than the limit of {COLUMNS:,}. Remove those not needed.")


def check_values(place: str, count: int) -> None:
    if count > VALUES:
        raise InputError(
            f"{place}: the row holds more values than the limit of {VALUES:,}. "
            "Remove its long lists, or if it wraps many rows, give each a line of its own."
        )


def json_values(text: str) -> int:
    """How many values a JSON text holds, without decoding it. Below the limit, the count may be too high."""
    if len(text) <= VALUES:
        return len(text)
    # Where strings remain after these, the commas and colons between them are past the limit already.
    syntax = _JSON_STRING.sub("", text, count=2 * VALUES + 2)
    return sum(map(syntax.count, ",[{"))


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested too deeply: the limit is {NESTING} levels. Flatten or remove it.")


def is_too_deep(row: Any) -> bool:
    level = [row]
    for _ in range(NESTING):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def check_turns(count: int) -> None:
    if count > TURNS:
        raise RowError(f"a conversation has more turns than the limit of {TURNS:,}. Shorten or remove it.")


def size_of(value: Any) -> int:
    if isinstance(value, str | bytes):
        return VALUE_SIZE + len(value)
    if isinstance(value, dict):
        return VALUE_SIZE + sum(map(size_of, value)) + sum(map(size_of, value.values()))
    return VALUE_SIZE + (sum(map(size_of, value)) if isinstance(value, list | tuple) else 0)


def check_expanded(size: int, what: str) -> None:
    if size > EXPANDED_SIZE:
        raise RowError(
            f"a row, repeated for each of its {what}, is longer than the limit of {EXPANDED_SIZE:,} characters. "
            f"Give it fewer {what}, or less text."
        )
