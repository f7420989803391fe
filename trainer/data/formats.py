"""Read a file of any format as rows of named values. What the names mean is the business of `dialects`."""

import shutil
from collections.abc import Collection, Iterator
from gzip import GzipFile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from kfp_rlhf.trainer.data.encoding import find_encoding, open_bytes, open_text
from kfp_rlhf.trainer.data.json_rows import json_rows
from kfp_rlhf.trainer.data.table_rows import column_name, table_rows
from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.store.scratch import scratch_folder

Fields = dict[str, Any]

_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"ARROW1": "an Arrow file",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
    b"version https://git-lfs": "a Git LFS pointer",
}
_IS_JSON = {".json": True, ".jsonl": True, ".ndjson": True, ".csv": False, ".tsv": False}


class Entry(NamedTuple):
    place: str
    format: str
    fields: Fields  # Names are in lower case, with no spaces around them.


def read_entries(name: str, path: Path, known: Collection[str]) -> Iterator[Entry]:
    """`known` are the column names by which a table's header is told from a title above it."""
    with open_bytes(name, path) as file:
        head = file.read(64)
    for mark, what in _FOREIGN.items():
        if head.startswith(mark):
            raise InputError(f"{name} is {what}. Give the data as JSONL, JSON, CSV, TSV or Parquet, plain or gzipped.")
    if head.startswith(b"PAR1") or _suffix(name) == ".parquet":
        for number, row in enumerate(_parquet_rows(name, path), 1):
            yield _entry(f"{name}, row {number}", "Parquet", row)
        return

    encoding = find_encoding(name, path)
    with open_text(name, path, encoding) as text:
        is_json = _IS_JSON.get(_suffix(name), text.read(4096).lstrip().startswith(("{", "[")))
    with open_text(name, path, encoding) as text:
        form = ("JSON" if is_json else "table") + ("" if encoding == "UTF-8" else f", {encoding}")
        for line, row in json_rows(name, text) if is_json else table_rows(name, text, known):
            yield _entry(f"{name}, line {line}", form, row)


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _entry(place: str, form: str, row: object) -> Entry:
    if not isinstance(row, dict):
        raise InputError(
            f'{place}: a row must be an object with named fields, such as {{"prompt": …}} or {{"messages": […]}}, '
            f"and this one is {row!r:.60}."
        )
    fields = {column_name(key): value for key, value in row.items()}
    if len(fields) < len(row):
        _refuse_repeats(place, list(row))
    return Entry(place, form, fields)


def _refuse_repeats(place: str, columns: list[str]) -> None:
    names = [column_name(column) for column in columns]
    if len(set(names)) < len(names):
        raise InputError(f"{place}: the column {max(names, key=names.count)!r} is there twice. Rename one.")


def _parquet_rows(name: str, path: Path) -> Iterator[Fields]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(_unzipped(name, path), buffer_size=1 << 20, pre_buffer=False) as file:
            _refuse_repeats(name, file.schema_arrow.names)
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not a whole Parquet file: {first_line(error)}. Copy or write it again.") from None


def _unzipped(name: str, path: Path) -> Path:
    """Parquet is read from its end, and gzip cannot go there quickly."""
    with open_bytes(name, path) as content:
        if not isinstance(content, GzipFile):
            return path
        copy = scratch_folder() / "unzipped.parquet"
        with copy.open("wb") as file:
            shutil.copyfileobj(content, file)
    return copy
