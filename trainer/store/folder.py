"""A location on a file system."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from kfp_rlhf.trainer.errors import MAKE_ROOM, NO_ROOM, InputError
from kfp_rlhf.trainer.store.location import FileInfo, Location

LOCK = "swap.lock"
DRAFT = ".draft"


class Folder(Location):
    def __init__(self, path: Path, is_users: bool = False) -> None:
        self.path = path
        self.is_users = is_users  # The user named it and it was there, so it stays even when it is empty.
        self.uri = str(path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def files(self) -> dict[str, FileInfo]:
        found = {}
        for folder, _, names in os.walk(self.path, onerror=_refuse_unless_gone):
            for file in (Path(folder, name) for name in names):
                try:
                    stat = file.stat()
                except OSError as error:
                    _refuse_unless_gone(error)
                else:
                    found[file.relative_to(self.path).as_posix()] = FileInfo(stat.st_size, stat.st_mtime)
        return found

    def read(self, name: str) -> bytes | None:
        return self._read(name, 0, -1)

    def read_range(self, name: str, span: range) -> bytes | None:
        return self._read(name, span.start, len(span))

    def _read(self, name: str, start: int, size: int) -> bytes | None:
        try:
            with (self.path / name).open("rb") as file:
                file.seek(start)
                return file.read(size)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"Cannot read {self.path / name}: {error.strerror}.") from None

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as draft:
            draft.write_bytes(content)

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        with _explained(self.path / name), FileLock(self.path / LOCK):
            if unchanged := self.read(name) == expected:
                self.write(name, content)
            return unchanged

    def require_atomic_swap(self) -> None:
        """Checks nothing, since one machine cannot tell whether its file locks hold on another."""

    def upload(self, name: str, path: Path) -> None:
        with replacing(self.path / name) as draft:
            shutil.move(path, draft)

    def move(self, source: str, name: str) -> None:
        with _explained(self.path / name), FileLock(self.path / LOCK), contextlib.suppress(FileNotFoundError):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / source).replace(self.path / name)
            self._prune(source)

    def rename(self, source: str, name: str) -> None:
        """Give a file another name in its folder. This takes no lock, and so no room on the disk."""
        with _explained(self.path / name), contextlib.suppress(FileNotFoundError):
            (self.path / source).replace(self.path / name)

    def local(self, names: Sequence[str]) -> Path:
        return self.path

    def delete(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            self._prune(name)

    def _prune(self, name: str) -> None:
        """Remove the file's empty parents. As in a bucket, a folder exists only while it holds something."""
        with contextlib.suppress(OSError):
            for parent in Path(name).parents[: -1 if self.is_users else None]:
                (self.path / parent).rmdir()


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a draft file, which replaces the target once it is whole and on disk."""
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}{DRAFT}")
    try:
        with _explained(target):
            try:
                _create(draft)
            except (FileNotFoundError, FileExistsError):
                # Another process found the folder empty, and removed it. If that was within `mkdir`, it says "exists".
                _create(draft)
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _refuse_unless_gone(error: OSError) -> None:
    """Another process may remove a folder or a file while it is listed."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # A network library raised it, and not the disk.
            raise
        remedy = MAKE_ROOM if error.errno in NO_ROOM else "Mend that, or choose another place."
        raise InputError(f"Cannot write {target}: {error.strerror}. {remedy}") from None
