"""Stream the rows of a Parquet file, within the limits.

A few bytes of Parquet can stand for a list of a billion texts. Nothing in the file says how large a row is, and
pyarrow has no cap of its own. So each file is first decoded on trial, in a process whose memory is capped.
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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.header import first_repeat
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line

# The result of each file's trial, which decodes all of it. A file is known by its path, its size and its times.
_tried: dict[tuple[Path, int, int, int], int] = {}
_CATEGORICAL_ROWS = 8192  # pyarrow copies all of a column's categories into each batch.
_BATCH_ROWS = (32, 1)  # The first is quick, and the second needs least memory.
_LOCK = threading.Lock()


def parquet_rows(name: str, stored: Path, unpacked: Path) -> Iterator[tuple[int, Fields]]:
    """Each row, after its number. The two paths differ for a file that is compressed as a whole."""
    status = stored.stat()
    if (key := (stored, status.st_size, status.st_mtime_ns, status.st_ctime_ns)) not in _tried:
        _tried[key] = safe_batch_rows(name, unpacked, status.st_size)
    first = 1
    for batch in _batches(name, unpacked, status.st_size, _tried[key]):
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{name}, rows {first} to {first + len(batch) - 1}: a value cannot be read ({first_line(error)}). "
                "Mend it, or remove its column."
            ) from None
        yield from enumerate(rows, first)
        first += len(batch)


def _batches(name: str, path: Path, packed: int, rows: int) -> Iterator[pa.RecordBatch]:
    """Decodes batches, of which none is larger than one row may be. `packed` is the size of the file as stored."""
    budget, first = limits.Budget(name, packed), 1
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            _check_footer(file, limits.Budget(name, packed))
            if rows > 1 and "dictionary<" in str(pa.struct(file.schema_arrow)):
                rows = _CATEGORICAL_ROWS
            for batch in file.iter_batches(batch_size=rows, use_threads=False):
                values, size = _measure(batch)
                budget.add_rows(len(batch))
                budget.add_unpacked(size, values)
                if values <= limits.VALUES and size <= limits.ROW_SIZE:
                    yield batch
                else:
                    for index in range(len(batch)):
                        values, size = _measure(row := batch.slice(index, 1))
                        limits.check_values(f"{name}, row {first + index}", values)
                        limits.check_row_size(f"{name}, row {first + index}", size)
                        yield row
                first += len(batch)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or "bad_alloc" in str(error) or "Out of memory" in str(error):
            raise MemoryError from None
        raise InputError(f"{name} is not a whole Parquet file: {first_line(error)}. Copy or write it again.") from None


def _check_footer(file: pq.ParquetFile, budget: limits.Budget) -> None:
    name, footer = budget.name, file.metadata
    limits.check_columns(name, footer.num_columns)
    if repeated := first_repeat(file.schema_arrow.names):
        raise InputError(f"{name}: the column {repeated!r} is there twice. Rename one.")
    if _depth(pa.struct(file.schema_arrow)) > limits.NESTING:
        raise limits.too_deep(f"{name}, row 1")
    for group in map(footer.row_group, range(footer.num_row_groups)):
        budget.add_rows(group.num_rows)
        budget.add_unpacked(group.total_byte_size, group.num_rows * footer.num_columns)


def _depth(type_: pa.DataType) -> int:
    return max((1 + _depth(type_.field(index).type) for index in range(type_.num_fields)), default=0)


def _measure(batch: pa.RecordBatch) -> tuple[int, int]:
    """The values at every level, and their bytes. A text that many rows share counts for each of them."""
    values = size = 0
    arrays = batch.columns
    while arrays:
        array = arrays.pop()
        if isinstance(array, pa.ExtensionArray):
            arrays.append(array.storage)
        elif isinstance(array, pa.DictionaryArray):
            arrays.append(array.dictionary_decode())
        elif isinstance(array, pa.StringViewArray | pa.BinaryViewArray):
            arrays.append(array.cast(pa.large_binary()))
        else:
            values += len(array)
            if isinstance(array, pa.StructArray):
                arrays += map(array.field, range(array.type.num_fields))
            elif isinstance(array, pa.ListArray | pa.LargeListArray):  # Or a map, which `flatten` does not take.
                offsets = array.offsets
                arrays.append(array.values[offsets[0].as_py() : offsets[-1].as_py()])
            elif array.type.num_fields:
                arrays.append(array.flatten())
            else:
                size += array.nbytes
    return values, size


def safe_batch_rows(name: str, path: Path, packed: int) -> int:
    """How many of the file's rows can be decoded at once. A file that is past a limit is refused."""
    with _LOCK:
        worker, answer = _worker(), ""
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
def _worker() -> Any:
    """Starts the process for trials. One serves all files, since its start takes longer than a small file does."""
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
            for batch in _batches(name, path, packed, rows):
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
