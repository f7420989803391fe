"""Decode a Parquet file on trial, in a process whose memory is capped.

A few bytes of Parquet can stand for a list of a billion texts. Nothing in the file says how large a row is, and
pyarrow has no cap of its own, so the only way to learn that a row fits is to decode it.
"""

import atexit
import contextlib
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.parquet_batches import batches
from kfp_rlhf.trainer.errors import InputError, RlhfError

_BATCH_ROWS = (32, 1)  # The first is quick, and the second needs least memory.
_LOCK = threading.Lock()


def safe_batch_rows(name: str, path: Path, packed: int) -> int:
    """How many of the file's rows can be decoded at once. A file that is past a limit is refused."""
    with _LOCK:
        worker, answer = _worker(), ""
        assert worker.stdin
        assert worker.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([name, str(path.absolute()), packed]), file=worker.stdin, flush=True)
                answer = worker.stdout.readline()
        finally:
            if not answer:
                _worker.cache_clear()
                _stop(worker)
    if not answer:
        if worker.returncode == -signal.SIGABRT:  # How C++ ends when it does not catch a failed allocation.
            raise _too_large(name)
        raise RlhfError(f"Cannot read {name}: the process that decodes it ended with code {worker.returncode}.")
    if isinstance(verdict := json.loads(answer), str):
        raise InputError(verdict)
    return int(verdict)


@functools.cache
def _worker() -> subprocess.Popen[str]:
    """One serves all files, since it takes longer to start than a small file takes to read."""
    # Arrow's own allocator reserves address space in advance, which would hide from the cap.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "ARROW_DEFAULT_MEMORY_POOL": "system"}
    command = [sys.executable, "-P", "-m", __name__]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True)
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


def _too_large(place: str) -> InputError:
    return InputError(
        f"{place}: decoding a row takes more memory than the limit: {limits.PARQUET_MEMORY >> 20} MiB and "
        f"{limits.PARQUET_MEMORY_RATIO} times the file's size. Remove its long lists, or write smaller row groups."
    )


def _try(name: str, path: Path, packed: int) -> int:
    for rows in _BATCH_ROWS:
        done = 0
        with contextlib.suppress(MemoryError):
            for batch in batches(name, path, packed, rows):
                done += len(batch)
            return rows
    raise _too_large(f"{name}, row {done + 1}")


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pa.enable_signal_handlers(False)
    given, hard = resource.getrlimit(resource.RLIMIT_AS)
    for line in sys.stdin:
        name, path, packed = json.loads(line)
        with contextlib.suppress(FileNotFoundError):  # Only Linux has this file, and only Linux enforces the cap.
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            cap = used + limits.PARQUET_MEMORY + limits.PARQUET_MEMORY_RATIO * packed
            resource.setrlimit(resource.RLIMIT_AS, (cap if given == resource.RLIM_INFINITY else min(cap, given), hard))
        try:
            print(_try(name, Path(path), packed), flush=True)
        except InputError as error:
            print(json.dumps(str(error)), flush=True)


if __name__ == "__main__":
    _serve()
