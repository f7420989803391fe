"""Folders on the local disk, for downloads and for files on their way to a store."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

from kfp_rlhf.trainer.errors import InputError

_PREFIX, _ALIVE = "kfp-rlhf-", "alive.lock"


def cache_folder() -> Path:
    """The folder that a machine's processes share. What we put in it may be deleted while no stage runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kfp-rlhf"
    folder = Path(os.environ.get("RLHF_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {folder} as a cache: {error.strerror}. Set RLHF_CACHE to another.") from None
    return folder


def scratch_folder() -> Path:
    """A new, empty folder that lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_own_folder()))


@functools.cache
def _own_folder() -> Path:
    """Each process holds a lock on its folder, so that the folder of one that was killed can be told and removed."""
    shared = cache_folder() / "scratch"
    shared.mkdir(exist_ok=True)
    with FileLock(shared / "sweep.lock"):
        # The cache may be a disk with a scratch folder of its own. Only ours have this name and hold this lock.
        for lock in shared.glob(f"{_PREFIX}*/{_ALIVE}"):
            with contextlib.suppress(Timeout, OSError), FileLock(lock, timeout=0):
                shutil.rmtree(lock.parent, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=shared))
        alive = FileLock(folder / _ALIVE, thread_local=False)
        alive.acquire()
    atexit.register(alive.release)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
