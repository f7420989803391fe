"""Stream the rows of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from kfp_rlhf.trainer.data.readers.parquet_batches import batches
from kfp_rlhf.trainer.data.readers.parquet_trial import safe_batch_rows
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, first_line


def parquet_rows(name: str, path: Path, packed: int) -> Iterator[tuple[int, Fields]]:
    """Each row, after its number."""
    first = 1
    for batch in batches(name, path, packed, safe_batch_rows(name, path, packed)):
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{name}, rows {first} to {first + len(batch) - 1}: a value cannot be read ({first_line(error)}). "
                "Mend it, or remove its column."
            ) from None
        yield from enumerate(rows, first)
        first += len(batch)
