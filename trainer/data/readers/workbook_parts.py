"""A workbook's zip archive, which holds each part to the limits before openpyxl builds it in memory."""

import contextlib
import zipfile
from typing import IO, Any, BinaryIO
from xml.parsers import expat

from openpyxl.xml.constants import MAX_ROW

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.errors import InputError

_ITEMS = {"worksheet": "row", "sst": "si"}  # By a part's root: the elements that openpyxl takes one at a time.
_CHUNK = 1 << 16
_LONGEST_TAG = 1 << 20  # The parser reads a tag again with each piece of it that arrives.
_BYTES_A_CHARACTER = 6  # As in `&quot;`.


class WorkbookParts(zipfile.ZipFile):
    def __init__(self, file: BinaryIO, budget: limits.Budget) -> None:
        super().__init__(file)
        self.name, self.budget = budget.name, budget
        self.merged: dict[str, list[str]] = {}  # By part, the ranges of its merged cells.
        self.loose_elements = 0  # Those outside rows and texts.
        size = sum(part.file_size for part in self.infolist())  # zipfile gives no more than a part declares.
        limits.check_unpacked(self.name, budget.packed, size, limits.UNPACKED_RATIO)
        if size > limits.WORKBOOK_SIZE:
            raise InputError(
                f"{self.name} unpacks to more than the limit of {limits.WORKBOOK_SIZE >> 20} MiB. Save it as CSV."
            )
        if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in self.infolist()):
            raise zipfile.BadZipFile("it is compressed as no workbook is")

    def open(self, name: Any, *arguments: Any, **options: Any) -> IO[bytes]:
        if name not in self.merged:
            with super().open(name) as part:
                self.merged[name] = _Scan(self, name).run(part)
        self.budget.add_unpacked(self.getinfo(name).file_size // 8)  # Many sheets may name one part.
        return super().open(name, *arguments, **options)


class _Scan:
    """One pass over a part's XML that keeps none of it."""

    def __init__(self, parts: WorkbookParts, part: str) -> None:
        self.parts, self.place = parts, f"{parts.name}, {part}"
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end
        self.parser.EntityDeclHandler = self._refuse_entity
        self.merged: list[str] = []
        self.item: str | None = None
        self.depth = self.item_depth = self.items = self.item_start = self.elements = self.cells = self.marks = 0

    def run(self, part: IO[bytes]) -> list[str]:
        fed = 0
        with contextlib.suppress(expat.ExpatError):  # It is an image, or else openpyxl stops at the same place.
            while chunk := part.read(_CHUNK):
                self.parser.Parse(chunk)
                fed += len(chunk)
                if fed - self.parser.CurrentByteIndex > _LONGEST_TAG:
                    raise self._refusal(f"an XML tag is longer than the limit of {_LONGEST_TAG:,} bytes")
                if self.item_depth:
                    limits.check_row_size(self.place, (fed - self.item_start) // _BYTES_A_CHARACTER)
                self.parts.budget.add_unpacked(0, 2 * self.marks)
                self.marks = 0
        return self.merged

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self.depth += 1
        self.marks += 4 + len(attributes)  # An element takes about four times as long to read as an attribute.
        if self.depth > limits.NESTING:
            raise limits.too_deep(self.place)
        if self.item_depth:
            self.elements += 1
            self.cells += self.depth == self.item_depth + 1
            if self.cells > limits.COLUMNS and self.item == "row":
                limits.check_columns(self.place, self.cells)
            if self.elements > limits.WORKBOOK_ELEMENTS:
                raise self._refusal(f"a row has more XML elements than the limit of {limits.WORKBOOK_ELEMENTS:,}")
            return
        tag = tag.rpartition(":")[2]
        if self.depth == 1:
            self.item = _ITEMS.get(tag)
        if tag == self.item:
            self.item_depth, self.item_start = self.depth, self.parser.CurrentByteIndex
            self.items, self.elements, self.cells = self.items + 1, 0, 0
            if tag == "row" and self.items > MAX_ROW:
                raise self._refusal(f"it has more rows than the limit of {MAX_ROW:,}")
            return
        if tag == "mergeCell":
            self.merged.append(attributes["ref"])
        self.parts.loose_elements += 1
        if self.parts.loose_elements > limits.WORKBOOK_ELEMENTS + self.parts.budget.packed:
            raise self._refusal(
                "its styles, merged cells and other XML elements outside the rows are more than the limit: "
                f"{limits.WORKBOOK_ELEMENTS:,} and one for each byte of the file"
            )

    def _end(self, tag: str) -> None:
        if self.depth == self.item_depth:
            self.item_depth = 0
        self.depth -= 1

    def _refuse_entity(self, *_: object) -> None:
        raise self._refusal("it declares an XML entity, which no workbook does")

    def _refusal(self, fault: str) -> InputError:
        return InputError(f"{self.place}: {fault}. Save it as CSV.")
