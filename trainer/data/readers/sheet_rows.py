"""Stream the rows of an Excel workbook."""

import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import MAX_ROW

from kfp_rlhf.trainer.config.columns import ReadOptions
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.header import HEAD_LINES, Header, candidates
from kfp_rlhf.trainer.data.readers.workbook_parts import WorkbookParts
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, first_line, suggest

_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # How a workbook spells a control character.
_MALFORMED = (LookupError, SyntaxError, ValueError, TypeError)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, *_MALFORMED)
_NO_VALUE = ValueError("a formula that failed, or was never computed")  # Neither text, nor a number, nor blank.

Cells = dict[int, Any]  # Those that hold something, by column from 0. A stray cell may be 16,000 columns away.


def sheet_rows(name: str, path: Path, options: ReadOptions, budget: limits.Budget) -> Iterator[tuple[str, int, Fields]]:
    """Each row, after its sheet's title and its number."""
    try:
        with path.open("rb") as file:
            book = _open(file, budget)
            for sheet, header in _chosen(name, book, options).items():
                title, rows = sheet.title, _rows(sheet)
                above = [any(cells.values()) for _, cells in itertools.islice(rows, header.line)][:-1]
                header.announce(f"{name}, sheet {title}, row {header.line}", any(above))
                columns = [(column, index) for index, column in enumerate(header.names) if column]
                for number, cells in rows:
                    if cells and not header.is_no_data(f"{name}, sheet {title}, row {number}", list(cells.values())):
                        budget.add_rows(1)
                        budget.add_unpacked(0, len(columns))
                        yield title, number, {column: cells.get(index, "") for column, index in columns}
    except _DAMAGE as error:
        raise InputError(
            f"{name} is a zip archive, and not a whole .xlsx workbook ({first_line(error)}). "
            "Unpack it, or save it again."
        ) from None


def _open(file: BinaryIO, budget: limits.Budget) -> Any:
    reader = ExcelReader(file, read_only=True, keep_links=False)
    reader.archive = WorkbookParts(file, budget)
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions that would not be saved.
        reader.read()
    return reader.wb


def _chosen(name: str, book: Any, options: ReadOptions) -> dict[Any, Header]:
    """The sheets that the user named, or else the one that holds data."""
    titles = [sheet.title for sheet in book.worksheets]
    options.sheets_found.update(titles)
    if options.sheets and not set(titles) & set(options.sheets):
        raise InputError(f"{name} has no sheet '{options.sheets[0]}'. {suggest(options.sheets[0], titles)}")
    headers = {}
    for sheet in book.worksheets:
        if sheet.title in options.sheets if options.sheets else sheet.sheet_state == "visible":
            found = candidates(_head(sheet), options.known)
            if header := max(found, key=lambda header: header.merit, default=None):
                headers[sheet] = header
    if options.sheets:
        return headers
    with_data = {sheet: header for sheet, header in headers.items() if header.hits}
    if len(with_data) > 1:
        several = ", ".join(sheet.title for sheet in with_data)
        raise InputError(f"{name} has data on several sheets: {several}. Name each to read with --sheets.")
    # With no known column anywhere, the widest table is the one to ask a mapping for.
    return with_data or dict(sorted(headers.items(), key=lambda item: -len(item[1].names))[:1])


def _head(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    for number, cells in itertools.islice(_rows(sheet), HEAD_LINES):
        width = max(cells, default=-1) + 1
        sheet.parent._archive.budget.add_unpacked(0, width)
        yield number, [cells.get(index, "") for index in range(width)]


def _rows(sheet: Any) -> Iterator[tuple[int, Cells]]:
    """Every row from the first, with a merged cell in each of its rows."""
    parts: WorkbookParts = sheet.parent._archive
    merged: dict[int, list[tuple[int, int]]] = {}  # By first row: each merged cell's column and last row.
    for span in map(CellRange, parts.merged[sheet._worksheet_path]):
        merged.setdefault(span.min_row, []).append((span.min_col - 1, span.max_row))
    spanning: dict[int, tuple[int, Any]] = {}  # By column: the last row of a merged cell, and its value.
    for number, stored in enumerate(_stored_rows(sheet), 1):
        parts.budget.add_unpacked(0, 1 + len(spanning))
        if not stored and not spanning:
            yield number, {}
            continue
        place, size = f"{parts.name}, sheet {sheet.title}, row {number}", 0
        cells: Cells = {}
        for cell in stored:
            limits.check_columns(place, cell["column"])
            if (value := _value(ReadOnlyCell(sheet, **cell))) != "":
                cells[cell["column"] - 1] = value
                size += len(value) if isinstance(value, str) else 0
                limits.check_row_size(place, size)  # Every cell may stand for the same long text.
        spanning = {index: span for index, span in spanning.items() if number <= span[0]}
        cells |= {index: value for index, (_, value) in spanning.items()}
        spanning |= {index: (last, cells[index]) for index, last in merged.get(number, ()) if index in cells}
        size = sum(len(value) for value in cells.values() if isinstance(value, str))
        limits.check_row_size(place, size)
        parts.budget.add_unpacked(size)
        yield number, dict(sorted(cells.items()))


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> Any:
        """A formula that was never computed becomes an error, where openpyxl would give a blank."""
        cell = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] != "str" and element.find(FORMULA_TAG) is not None:
            cell["data_type"] = "e"
        return cell


def _stored_rows(sheet: Any) -> Iterator[list[Any]]:
    """openpyxl's public rows fill each gap between cells, and leave out in silence what is not in order."""
    book, before = sheet.parent, 0
    with sheet._get_source() as source:
        parser = _Parser(source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for number, cells in parser.parse():
            if number > MAX_ROW:
                raise ValueError(f"it has a row past number {MAX_ROW:,}")
            if number <= before:
                raise ValueError(f"it has row {number} after row {before}")
            parser.row_dimensions.clear()
            yield from itertools.repeat([], number - before - 1)
            yield cells
            before = number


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
