"""Stream the rows of a CSV or TSV file, as spreadsheets and scripts write them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TextIO

from kfp_rlhf.trainer import report
from kfp_rlhf.trainer.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 30  # The header is looked for in these.
_LONGEST_CELL = 2**31 - 1  # The most that the csv module takes on every platform.
_QUOTING = 'Put "double quotes" around a cell that holds a separator, a line break or a quote, and double its quotes.'


class _Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # The file is written as `a, b`.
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
    if needed and "".join(head[: header.line - 1]).strip():
        report.say(f"{name}: the header is on line {header.line}. What stands above it is left out.")

    for line, cells in _cells(name, itertools.chain(head[header.line :], text), header):
        if not any(map(str.strip, cells)) or all(map(_is_named, cells, names)):
            continue  # A blank row, or the header again where two files were joined.
        fits = needed <= len(cells) <= len(names) and not any(map(str.strip, cells[width:]))
        if needed and not fits:  # With no known column, the unknown shape is the fault to report.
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
    def merit(header: _Header) -> tuple[int, bool, int, int]:
        hits = sum(name in known for name in header.names)
        return hits, bool(hits) or len(header.names) > 1, -header.line, len(header.names)

    delimiters = dict.fromkeys(usual + _DELIMITERS)
    found = (header for delimiter in delimiters for header in _candidates(head, delimiter, known))
    return max(found, key=merit, default=None)


def _candidates(head: list[str], delimiter: str, known: Collection[str]) -> Iterator[_Header]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    widest = 0
    for cells in reader:
        names = [column_name(cell) for cell in cells]
        filled = sum(map(bool, names))
        # Below rows as wide as itself, a row with one known name is data that happens to hold the word.
        if filled > widest or filled == widest == 1 or sum(name in known for name in names) > 1:
            yield _Header(reader.line_num, delimiter, _is_spaced(head[reader.line_num - 1 :], delimiter), names)
        widest = max(widest, filled)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space leads every unquoted cell, in the header and the rows. Then it is syntax, and not text."""
    bare = re.compile(re.escape(delimiter) + r"[^ \n]")
    unquoted = re.sub(r'"[^"]*("|\Z)', " ", "".join(lines))
    return f"{delimiter} " in lines[0] and not bare.search(unquoted)
