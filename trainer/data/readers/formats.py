"""Read a file of any format as rows of named values. What the names mean is the business of `shapes`."""

import codecs
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kfp_rlhf.trainer.data.columns import Layout, column_name
from kfp_rlhf.trainer.data.readers.encoding import find_encoding, is_gzipped, open_bytes, open_text
from kfp_rlhf.trainer.data.readers.header import first_repeat
from kfp_rlhf.trainer.data.readers.json_rows import json_rows
from kfp_rlhf.trainer.data.readers.table_rows import table_rows
from kfp_rlhf.trainer.data.records import Broken, Fields
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.scratch import scratch_folder

_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old format, or one with a password",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"ARROW1": "an Arrow file",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
    b"```": "Markdown, with ``` around its data",
    b"version https://git-lfs": "a Git LFS pointer",
}
_IS_JSON = {".json": True, ".jsonl": True, ".ndjson": True, ".csv": False, ".tsv": False}


class Entry(NamedTuple):
    place: str
    format: str
    fields: Fields | Broken  # By `column_name`.


def read_entries(name: str, path: Path, layout: Layout) -> Iterator[Entry]:
    """The libraries for Parquet and for workbooks are slow to load, so only a file that needs one loads it."""
    with open_bytes(name, path) as file:
        head = file.read(64)
    for mark, what in _FOREIGN.items():
        if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(mark):
            raise InputError(f"{name} is {what}. Give the data as JSONL, JSON, CSV, TSV, Parquet or .xlsx.")
    if head.startswith(b"PAR1") or _suffix(name) == ".parquet":
        from kfp_rlhf.trainer.data.readers.parquet_rows import parquet_rows

        for number, row in parquet_rows(name, _unzipped(name, path)):
            yield _entry(f"{name}, row {number}", "Parquet", row)
    elif head.startswith(b"PK\x03\x04"):
        from kfp_rlhf.trainer.data.readers.sheet_rows import sheet_rows

        for sheet, number, row in sheet_rows(name, _unzipped(name, path), layout):
            yield Entry(f"{name}, sheet {sheet}, row {number}", f"sheet {sheet}", row)
    else:
        yield from _text_entries(name, path, layout)


def _text_entries(name: str, path: Path, layout: Layout) -> Iterator[Entry]:
    encoding = find_encoding(name, path)
    with open_text(name, path, encoding) as text:
        is_json = _IS_JSON.get(_suffix(name), text.read(4096).lstrip().startswith(("{", "[")))
    with open_text(name, path, encoding) as text:
        form = ("JSON" if is_json else "table") + ("" if encoding == "UTF-8" else f", {encoding}")
        for line, row in (json_rows if is_json else table_rows)(name, text, layout.known):
            yield _entry(f"{name}, line {line}", form, row)


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _entry(place: str, form: str, row: object) -> Entry:
    if isinstance(row, dict):
        fields = {column_name(key): value for key, value in row.items()}
        if len(fields) < len(row):
            repeated = first_repeat(map(column_name, row))
            return Entry(place, form, Broken(f"the column {repeated!r} is there twice", str(row)))
        return Entry(place, form, fields)
    if isinstance(row, list):
        return Entry(place, f"{form}, bare lists", {"messages": row})
    if isinstance(row, Broken):
        return Entry(place, form, row)
    return Entry(place, form, Broken('a row must be an object, such as {"prompt": …}, or a list of messages', str(row)))


def _unzipped(name: str, path: Path) -> Path:
    """Parquet and workbooks are read from their ends, and gzip cannot go there quickly."""
    if not is_gzipped(path):
        return path
    copy = scratch_folder() / "unzipped"
    with open_bytes(name, path) as content, copy.open("wb") as file:
        shutil.copyfileobj(content, file)
    return copy
