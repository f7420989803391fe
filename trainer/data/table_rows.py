"""Stream the rows of a CSV or TSV file, as spreadsheets and scripts write them."""

import contextlib
import csv
import io
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TextIO

from kfp_rlhf.trainer.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 30  # The header is looked for in these.
_LONGEST_CELL = 2**31 - 1  # The most that the csv module takes on every platform.
_QUOTING = 'Put "double quotes" around a cell that holds a separator, a line break or a quote, and double its quotes.'


class _Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # The file is written as "a", "b".
    names: list[str]


def column_name(text: str) -> str:
    return text.replace("\ufeff", "").strip().lower()


def table_rows(name: str, text: TextIO, known: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, after the number of the line on which it starts. The header is the row with most `known` names."""
    csv.field_size_limit(_LONGEST_CELL)
    head = list(itertools.islice(text, _HEAD_LINES))
    header = _find_header(head, "\t" if ".tsv" in name.lower() else ",", known)
    if header is None:
        return
    names = header.names
    if repeated := [column for column in names if column and names.count(column) > 1]:
        raise InputError(f"{name}, line {header.line}: the column '{repeated[0]}' is there twice. Rename one.")
    # A spreadsheet pads its rows with empty cells. Text in one of those has spilled from the cell before.
    width = max(index for index, column in enumerate(names, 1) if column)
    needed = max((index for index, column in enumerate(names, 1) if column in known), default=0)

    for line, cells in _cells(name, itertools.chain(head[header.line :], text), header):
        if not any(map(str.strip, cells)) or all(map(_is_named, cells, names)):
            continue  # A blank row, or the header again where two files were joined.
        if not needed <= len(cells) <= len(names) or any(map(str.strip, cells[width:])):
            raise InputError(
                f"{name}, line {line}: the header has {width} cell(s), and this row has {len(cells)}. {_QUOTING}"
            )
        yield line, {column: cell for column, cell in zip(names, cells, strict=False) if column}


def _is_named(cell: str, name: str) -> bool:
    return column_name(cell) == name


def _cells(name: str, lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise InputError(f"{name}, line {line}: a quote is not closed where its cell ends. {_QUOTING}") from None


def _find_header(head: list[str], usual: str, known: Collection[str]) -> _Header | None:
    def merit(header: _Header) -> tuple[int, int, int]:
        return sum(name in known for name in header.names), -header.line, len(header.names)

    styles = itertools.product((False, True), dict.fromkeys(usual + _DELIMITERS))
    found = (header for spaced, delimiter in styles for header in _candidates(head, delimiter, spaced, known))
    return max(found, key=merit, default=None)


def _candidates(head: list[str], delimiter: str, spaced: bool, known: Collection[str]) -> Iterator[_Header]:
    reader = csv.reader(io.StringIO("".join(head)), delimiter=delimiter, skipinitialspace=spaced)
    widest = 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            names = [column_name(cell) for cell in cells]
            filled = sum(map(bool, names))
            # Below rows as wide as itself, a row with one known name is data that happens to hold the word.
            if filled > widest or sum(name in known for name in names) > 1 or (widest == 1 and filled == 1):
                yield _Header(reader.line_num, delimiter, spaced, names)
            widest = max(widest, filled)
