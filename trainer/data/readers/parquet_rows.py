"""Stream the rows of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from kfp_rlhf.trainer.data.readers.parquet_batches import batches
from kfp_rlhf.trainer.data.readers.parquet_trial import safe_batch_rows
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, first_line

# The result of each file's trial, which decodes all of it. A file is known by its path, its size and its times.
_tried: dict[tuple[Path, int, int, int], int] = {}


def parquet_rows(name: str, stored: Path, unpacked: Path) -> Iterator[tuple[int, Fields]]:
    """Each row, after its number. The two paths differ for a file that is compressed as a whole."""
    status = stored.stat()
    if (key := (stored, status.st_size, status.st_mtime_ns, status.st_ctime_ns)) not in _tried:
        _tried[key] = safe_batch_rows(name, unpacked, status.st_size)
    first = 1
    for batch in batches(name, unpacked, status.st_size, _tried[key]):
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{name}, rows {first} to {first + len(batch) - 1}: a value cannot be read ({first_line(error)}). "
                "Mend it, or remove its column."
            ) from None
        yield from enumerate(rows, first)
        first += len(batch)
