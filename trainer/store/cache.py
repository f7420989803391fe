"""Downloads that a machine's processes share. Each file comes down once, and those unused for longest make room."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from filelock import FileLock

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.location import in_parallel
from kfp_rlhf.trainer.store.scratch import cache_folder

LIMIT_VARIABLE = "RLHF_CACHE_GB"
_LIMIT_GB = 50
_IN_USE = "in-use.lock"
_KEY = re.compile("[0-9a-f]{64}")
_PARTS = {_IN_USE, "filling.lock", "arriving", "files"}

# Each holds a shared lock on an entry until this process ends, since a library may open a file at any time.
_held: dict[Path, IO[bytes]] = {}


def filled(
    key: str,
    sizes: Mapping[str, int],
    is_sound: Callable[[str, Path], bool],
    download: Callable[[str, Path], None],
) -> Path:
    """A folder with the files named in `sizes`. `key` is a SHA-256 of what they hold."""
    entry = _hold(cache_folder() / "downloads" / key)
    folder = entry / "files"

    def lacks(name: str) -> bool:
        try:
            return not is_sound(name, folder / name)
        except FileNotFoundError:
            return True

    def lacking(names: list[str]) -> list[str]:
        return [name for name, lacked in zip(names, in_parallel(lacks, names), strict=True) if lacked]

    def bring(name: str) -> None:
        download(name, entry / "arriving" / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (entry / "arriving" / name).replace(folder / name)

    if wanted := lacking(list(sizes)):
        with FileLock(entry / "filling.lock"):
            if wanted := lacking(wanted):  # Another process may have brought them meanwhile.
                shutil.rmtree(entry / "arriving", ignore_errors=True)
                _make_room(entry.parent, sum(sizes[name] for name in wanted))
                in_parallel(bring, wanted)
    return folder


def _hold(entry: Path) -> Path:
    with _sweeping(entry.parent):
        entry.mkdir(exist_ok=True)
        (entry / _IN_USE).touch()  # Its time is that of the last use.
        if entry not in _held:
            _held[entry] = (entry / _IN_USE).open("r+b")
            fcntl.flock(_held[entry], fcntl.LOCK_SH)
    return entry


def _make_room(downloads: Path, needed: int) -> None:
    """Remove entries that no process holds, until `needed` bytes fit both the limit and the disk."""
    with _sweeping(downloads):
        entries = {entry: Folder(entry).files() for entry in downloads.iterdir() if _is_ours(entry)}
        sizes = {entry: sum(file.size for file in files.values()) for entry, files in entries.items()}
        excess = needed + max(sum(sizes.values()) - _limit(), -shutil.disk_usage(downloads).free)
        for entry in sorted(entries, key=lambda entry: max((f.modified for f in entries[entry].values()), default=0)):
            if excess <= 0:
                break
            with contextlib.suppress(BlockingIOError, PermissionError), (entry / _IN_USE).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry, ignore_errors=True)
                excess -= sizes[entry]


def _is_ours(entry: Path) -> bool:
    """The cache may be a disk with downloads of its own. Ours are named by a key, and hold our lock and parts only."""
    try:
        return bool(_KEY.fullmatch(entry.name)) and {_IN_USE} <= {part.name for part in entry.iterdir()} <= _PARTS
    except OSError:
        return False


@contextlib.contextmanager
def _sweeping(downloads: Path) -> Iterator[None]:
    try:
        with FileLock(downloads / "kfp-rlhf.lock"):  # Locking empties the file, so its name must be ours alone.
            yield
    except OSError as error:
        raise InputError(f"Cannot use {downloads} as a cache: {error.strerror}. Set RLHF_CACHE to another.") from None


def _limit() -> float:
    value = os.environ.get(LIMIT_VARIABLE) or str(_LIMIT_GB)
    try:
        return float(value) * 1e9
    except ValueError:
        raise InputError(f"{LIMIT_VARIABLE} is '{value}', but it must be a number of gigabytes.") from None
