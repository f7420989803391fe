"""A download cache that a machine's processes share. It evicts the files that were least recently used."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from filelock import FileLock

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.location import FileInfo, in_parallel
from kfp_rlhf.trainer.store.scratch import cache_folder

LIMIT_VARIABLE = "RLHF_CACHE_GB"
_LIMIT_GB = 50
_IN_USE = "in-use.lock"
_KEY = re.compile("[0-9a-f]{64}")
_PARTS = {_IN_USE, "filling.lock", "arriving", "files"}

# Each holds a shared lock on an entry until this process ends, since a library may open a file at any time.
_held: dict[Path, IO[bytes]] = {}
_asked_for: dict[Path, set[str]] = {}  # The files of each entry that this process uses.


def filled(
    key: str,
    sizes: Mapping[str, int],
    is_intact: Callable[[str, Path], bool],
    download: Callable[[str, Path], None],
) -> Path:
    """A folder with the files named in `sizes`. `key`, a SHA-256, and a name together say what a file holds."""
    entry = _hold(cache_folder() / "downloads" / key, sizes)
    folder = entry / "files"

    def lacking(names: list[str]) -> list[str]:
        intact = in_parallel(lambda name: (folder / name).exists() and is_intact(name, folder / name), names)
        return [name for name, is_there in zip(names, intact, strict=True) if not is_there]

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


def _hold(entry: Path, names: Iterable[str]) -> Path:
    with _cache_lock(entry.parent):
        _asked_for.setdefault(entry, set()).update(f"files/{name}" for name in names)
        entry.mkdir(exist_ok=True)
        (entry / _IN_USE).touch()  # Its time is that of the last use.
        if entry not in _held:
            _held[entry] = (entry / _IN_USE).open("r+b")
            fcntl.flock(_held[entry], fcntl.LOCK_SH)
    return entry


def _make_room(downloads: Path, needed: int) -> None:
    """Remove what no process uses, until `needed` bytes fit both the limit and the disk."""
    with _cache_lock(downloads):
        entries = {entry: Folder(entry).files() for entry in downloads.iterdir() if _is_ours(entry)}
        sizes = {entry: sum(file.size for file in files.values()) for entry, files in entries.items()}
        excess = needed + max(sum(sizes.values()) - _limit(), -shutil.disk_usage(downloads).free)
        for entry in sorted(entries, key=lambda entry: max((f.modified for f in entries[entry].values()), default=0)):
            if excess <= 0:
                break
            if entry in _held:
                excess -= _evict_files(entry, entries[entry], excess)
                continue
            with contextlib.suppress(BlockingIOError, PermissionError), (entry / _IN_USE).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry, ignore_errors=True)
                excess -= sizes[entry]


def _evict_files(entry: Path, files: Mapping[str, FileInfo], excess: float) -> int:
    """Evict files from an entry that only this process holds. Otherwise one that every run uses would grow for ever."""
    unused = [name for name in files if name.startswith("files/") and name not in _asked_for[entry]]
    freed = 0
    with contextlib.suppress(BlockingIOError, PermissionError):
        fcntl.flock(_held[entry], fcntl.LOCK_EX | fcntl.LOCK_NB)
        for name in sorted(unused, key=lambda name: files[name].modified):
            if freed < excess:
                (entry / name).unlink(missing_ok=True)
                freed += files[name].size
    # A refused change of a lock gives the lock up. No other process sweeps before it is back.
    fcntl.flock(_held[entry], fcntl.LOCK_SH)
    return freed


def _is_ours(entry: Path) -> bool:
    """Whether we made this folder, since the disk may hold others. Ours has a key as its name, and only our parts."""
    try:
        return bool(_KEY.fullmatch(entry.name)) and {_IN_USE} <= {part.name for part in entry.iterdir()} <= _PARTS
    except OSError:
        return False


@contextlib.contextmanager
def _cache_lock(downloads: Path) -> Iterator[None]:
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
