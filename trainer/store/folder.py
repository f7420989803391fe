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


class Folder(Location):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.uri = str(path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def files(self) -> dict[str, FileInfo]:
        found = {}
        for file in filter(Path.is_file, self.path.rglob("*")):
            with contextlib.suppress(FileNotFoundError):  # Another process may remove it meanwhile.
                stat = file.stat()
                found[file.relative_to(self.path).as_posix()] = FileInfo(stat.st_size, stat.st_mtime)
        return found

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"Cannot read {self.path / name}: {error.strerror}.") from None

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as draft:
            draft.write_bytes(content)

    def swap(self, name: str, expected: bytes | None, content: bytes) -> None:
        with FileLock(self.path / f"{name}.lock"):
            if self.read(name) == expected:
                self.write(name, content)

    def upload(self, name: str, path: Path) -> None:
        with replacing(self.path / name) as draft:
            shutil.move(path, draft)

    def local(self, names: Sequence[str]) -> Path:
        return self.path

    def delete(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            # As in a bucket, a folder exists only while it holds something.
            with contextlib.suppress(OSError):
                for parent in Path(name).parents:
                    (self.path / parent).rmdir()


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A draft that takes the file's place once it is whole and on disk."""
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None:  # Not the disk's, but a network library's.
            raise
        remedy = MAKE_ROOM if error.errno in NO_ROOM else "Mend that, or choose another place."
        raise InputError(f"Cannot write {target}: {error.strerror}. {remedy}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
