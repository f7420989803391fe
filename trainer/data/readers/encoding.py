"""From a file's bytes to its text: the character encoding."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.compression import open_bytes
from kfp_rlhf.trainer.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
_WESTERN = "Windows-1252"
# Almost any bytes decode as Windows-1252. These are what other encodings look like when they do.
_NOT_WESTERN = re.compile(
    r"[Â-ß][\xa1-\xaa\xac-\xb3\xb5-\xba\xbc-\xbf]|Ã[^\x00-\x7f]|â€|ðŸ"  # UTF-8
    r"|[\xa1-\xff]{5}|[\u0192\u201a].[\u0192\u201a]"  # Cyrillic, Greek and East Asian code pages
    r"|[a-z][ŽŠŒŸÕ]|[A-Za-z][\u0192\u201a\u201e\u02c6\u2021\xb3\xb9][a-z]"  # Mac Roman, DOS and Central European ones
)
_CHUNK = 1 << 20


@contextlib.contextmanager
def open_text(name: str, path: Path, encoding: str, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """A file's text, without its byte-order mark, and with every line end as `\\n`."""
    with open_bytes(name, path) as file:
        yield io.TextIOWrapper(file, "utf-8-sig" if encoding == "UTF-8" else encoding, errors)


def lines_of(text: TextIO) -> Iterator[str]:
    """A line that is longer than a row may be comes in parts, of which the first is just too long."""
    return iter(functools.partial(text.readline, limits.ROW_SIZE + 1), "")


def find_encoding(name: str, path: Path) -> str:
    """The encoding in which the whole file can be read."""
    with open_bytes(name, path) as file:
        head = file.read(64)
    marked = next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)
    encoding = marked or _unmarked(head)
    if _decodes(name, path, encoding):
        return encoding
    if encoding == "UTF-8" and not marked and _decodes(name, path, _WESTERN) and _is_western(name, path):
        return _WESTERN
    with open_text(name, path, encoding, "replace") as text:
        line = next(number for number, line in enumerate(lines_of(text), 1) if "\ufffd" in line)
    raise InputError(
        f"{name}, line {line}: the text is not valid {encoding}, and the file is not {_WESTERN} either. "
        "Save all of it as UTF-8."
    )


def _unmarked(head: bytes) -> str:
    """A file starts with syntax or a header, and in UTF-16 every other byte of those is zero."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) <= len(head) // 8:
        return "UTF-8"
    return "UTF-16-BE" if even > odd else "UTF-16-LE"


def _decodes(name: str, path: Path, encoding: str) -> bool:
    """This pass also counts the rows that can be told without parsing, so that too many are refused quickly."""
    budget = limits.Budget(name, path.stat().st_size)
    with open_text(name, path, encoding) as text, contextlib.suppress(UnicodeError):
        while chunk := text.read(_CHUNK):
            budget.add_rows(chunk.count("\n{" if '"' in chunk else "\n"))
        return True
    return False


def _is_western(name: str, path: Path) -> bool:
    with open_text(name, path, _WESTERN) as text:
        return not any(_NOT_WESTERN.search(line) for line in lines_of(text) if not line.isascii())
