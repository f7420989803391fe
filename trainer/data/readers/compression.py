"""A file's content, decompressed if its first bytes say so, whatever its name says."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.errors import InputError, first_line

SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?)$")
_MARKS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"  # pzstd starts with a frame that is skipped.
)
_CHUNK = 1 << 16


class CutShort(InputError):
    """A compressed file that cannot be read to its end."""


def compression_of(path: Path) -> str | None:
    with path.open("rb") as file:
        found = _MARKS.match(file.read(16))
    return found.lastgroup if found else None


@contextlib.contextmanager
def open_bytes(name: str, path: Path) -> Iterator[BinaryIO]:
    compression = compression_of(path)
    with path.open("rb") as file:
        yield cast(BinaryIO, io.BufferedReader(_Unpacked(name, file, compression), _CHUNK)) if compression else file


class _Unpacked(io.RawIOBase):
    def __init__(self, name: str, file: BinaryIO, compression: str) -> None:
        self._name, self._file, self._compression = name, file, compression
        self._chunks, self._chunk = filter(None, _chunks(file, compression)), io.BytesIO()
        self._size = self._lines = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._chunk.readinto(buffer):
            return size
        try:
            chunk = next(self._chunks, b"")
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The disk failed, and not the file.
                raise
            raise CutShort(
                f"{self._name}, line {self._lines + 1}: the {self._compression} file is cut short or damaged "
                f"({first_line(error)}). Copy or compress it again."
            ) from None
        if not chunk:
            return 0
        self._chunk = io.BytesIO(chunk)
        self._size += len(chunk)
        self._lines += chunk.count(b"\n")
        ratio = limits.GZIP_RATIO if self._compression == "gzip" else limits.UNPACKED_RATIO
        limits.check_unpacked(self._name, self._file.tell(), self._size, ratio)
        return self._chunk.readinto(buffer)


def _chunks(file: BinaryIO, compression: str) -> Iterator[bytes]:
    if compression == "gzip":
        content = gzip.GzipFile(fileobj=file)
        return iter(lambda: content.read1(_CHUNK), b"")
    if compression == "zstd":
        import pyarrow as pa

        frames = pa.CompressedInputStream(file, "zstd")
        return iter(lambda: frames.read(_CHUNK), b"")
    return _streams(file, bz2.BZ2Decompressor if compression == "bzip2" else lzma.LZMADecompressor)


def _streams(file: BinaryIO, new: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take a damaged second stream for the end of the file, and lose its rows."""
    packed = b""
    while packed := packed or file.read(_CHUNK):
        if packed := packed.lstrip(b"\0"):  # Padding.
            stream = new()
            yield stream.decompress(packed, _CHUNK)
            while not stream.eof:
                packed = file.read(_CHUNK) if stream.needs_input else b""
                if stream.needs_input and not packed:
                    raise EOFError("it ends before its end marker")
                yield stream.decompress(packed, _CHUNK)
            packed = stream.unused_data
