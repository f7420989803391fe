"""Stream the rows of an Excel workbook."""

import contextlib
import functools
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import MAX_ROW

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.columns import Layout
from kfp_rlhf.trainer.data.readers.header import HEAD_LINES, Header, candidates
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, first_line, suggest

_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # How a workbook spells a control character.
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, ValueError, TypeError)
_NO_VALUE = ValueError("a formula that failed, or was never computed")  # Neither text, nor a number, nor blank.


def sheet_rows(name: str, path: Path, layout: Layout) -> Iterator[tuple[str, int, Fields]]:
    """Each row, after its sheet's title and its number."""
    try:
        _check_size(name, path)
        with contextlib.ExitStack() as stack:
            book = functools.cache(functools.partial(_open, stack, path))
            for title, header in _chosen(name, book, layout).items():
                rows = _rows(book, title)
                above = [cells for _, cells in itertools.islice(rows, header.line)][:-1]
                header.announce(f"{name}, sheet {title}, row {header.line}", any(map(any, above)))
                for number, cells in rows:
                    place = f"{name}, sheet {title}, row {number}"
                    limits.check_row_size(place, sum(len(cell) for cell in cells if isinstance(cell, str)))
                    if not header.is_no_data(place, cells):
                        yield title, number, header.fields(cells + [""] * len(header.names))
    except _DAMAGE as error:
        raise InputError(
            f"{name} is a zip archive, and not a whole .xlsx workbook ({first_line(error)}). "
            "Unpack it, or save it again."
        ) from None


def _check_size(name: str, path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())  # zipfile gives no more than a part declares.
    limits.check_unpacked(name, path.stat().st_size, size, limits.UNPACKED_RATIO)
    if size > limits.WORKBOOK_SIZE:
        raise InputError(f"{name} unpacks to more than the limit of {limits.WORKBOOK_SIZE >> 20} MiB. Save it as CSV.")


def _open(stack: contextlib.ExitStack, path: Path, computed: bool) -> Any:
    """With `computed`, a formula's cell holds its last result."""
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions that would not be saved.
        return openpyxl.load_workbook(stack.enter_context(path.open("rb")), read_only=True, data_only=computed)


def _chosen(name: str, book: Callable[[bool], Any], layout: Layout) -> dict[str, Header]:
    """The sheets that the user named, or else the one that holds data."""
    titles = [sheet.title for sheet in book(False).worksheets if layout.sheets or sheet.sheet_state == "visible"]
    if layout.sheets and not set(titles) & set(layout.sheets):
        raise InputError(f"{name} has no sheet '{layout.sheets[0]}'. {suggest(layout.sheets[0], titles)}")
    headers = {}
    for title in titles:
        found = list(candidates(itertools.islice(_rows(book, title), HEAD_LINES), layout.known))
        if found and title in (layout.sheets or titles):
            headers[title] = max(found, key=lambda header: header.merit)
    if layout.sheets:
        return headers
    with_data = {title: header for title, header in headers.items() if header.hits}
    if len(with_data) > 1:
        raise InputError(f"{name} has data on several sheets: {', '.join(with_data)}. Name each to read with --sheets.")
    # With no known column anywhere, the widest table is the one to ask a mapping for.
    return with_data or dict(sorted(headers.items(), key=lambda item: -len(item[1].names))[:1])


def _rows(book: Callable[[bool], Any], title: str) -> Iterator[tuple[int, list[Any]]]:
    merged, results = _merged(book(False)[title]), None
    spanning: dict[int, tuple[int, Any]] = {}  # By column: the last row of a merged cell, and its value.
    for number, cells in enumerate(_cells(book(False)[title]), 1):
        if number > MAX_ROW:  # openpyxl would make up every blank row before it.
            raise ValueError(f"it has a row past number {MAX_ROW:,}")
        values = list(map(_value, cells))
        if formulas := [index for index, cell in enumerate(cells) if cell.data_type == "f"]:
            results = results or enumerate(_cells(book(True)[title]), 1)
            computed = next(row for other, row in results if other == number)
            for index in formulas:
                is_stale = computed[index].value is None and computed[index].data_type != "str"
                values[index] = _NO_VALUE if is_stale else _value(computed[index])
        spanning |= {index: (last, values[index]) for index, last in merged.get(number, ()) if index < len(values)}
        for index, (last, value) in spanning.items():
            if number <= last:
                values += [""] * (index + 1 - len(values))
                values[index] = value
        yield number, values


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs write too small a size, and openpyxl would stop there.
    yield from sheet.rows


def _merged(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, each merged cell's column and last row. A streamed sheet has no public way to them."""
    ranges, tail = set(), b""
    with sheet._get_source() as source:
        while chunk := source.read(1 << 20):
            ranges.update(_MERGED.findall(tail + chunk))
            tail = chunk[-64:]
    merged: dict[int, list[tuple[int, int]]] = {}
    for span in (CellRange(each.decode()) for each in ranges):
        merged.setdefault(span.min_row, []).append((span.min_col - 1, span.max_row))
    return merged


def _value(cell: Any) -> Any:
    """Text where the cell says what was typed. A date or a formatted number stays what it is, and so is not text."""
    value = cell.value
    if cell.data_type == "e":
        return _NO_VALUE
    if value is None or isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _CONTROL.sub(lambda match: chr(int(match[1], 16)), value or ""))
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return value
    if cell.number_format in ("General", "@"):
        return f"{value:.15g}"
    is_padded = not cell.number_format.strip("0") and value == int(value)
    return f"{int(value):0{len(cell.number_format)}d}" if is_padded else float(value)
