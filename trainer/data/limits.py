"""Bounds on raw data. They are far above real data, and keep a wrong file from taking all memory or all day."""

from typing import Any

from kfp_rlhf.trainer.errors import InputError

ROW_SIZE = 16 << 20  # Characters, or bytes in Parquet.
NESTING = 64
REPLIES = 64  # To one prompt. The pairs grow with the square of it.
UNPACKED_SIZE = 256 << 20  # Any compressed file may hold this many bytes,
UNPACKED_RATIO = 200  # and this many more for each of its own.
WORKBOOK_SIZE = 1 << 30  # Unpacked. A workbook's texts are all in memory at once.


def check_row_size(place: str, size: int) -> None:
    if size > ROW_SIZE:
        raise InputError(
            f"{place}: the row is longer than the limit of {ROW_SIZE:,} characters. "
            "Look for a quote or a bracket that is not closed, or for many rows that are written as one."
        )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested too deeply: the limit is {NESTING} levels. Flatten or remove it.")


def check_nesting(place: str, row: Any) -> None:
    level = [row]
    for _ in range(NESTING):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return
    raise too_deep(place)


def check_unpacked(name: str, packed: int, unpacked: int) -> None:
    if unpacked > UNPACKED_SIZE + UNPACKED_RATIO * packed:
        raise InputError(
            f"{name} unpacks to more than the limit: {UNPACKED_SIZE >> 20} MiB and {UNPACKED_RATIO} times its own "
            "size. If that is what it should hold, give it as JSONL or CSV that is not compressed."
        )
