"""Stream the rows of a Parquet file."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.header import first_repeat
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, first_line

_BATCH_ROWS = 32  # A batch is unpacked before its rows can be measured.


def parquet_rows(name: str, path: Path) -> Iterator[tuple[int, Fields]]:
    """Each row, after its number."""
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if repeated := first_repeat(file.schema_arrow.names):
                raise InputError(f"{name}: the column {repeated!r} is there twice. Rename one.")
            if _depth(pa.struct(file.schema_arrow)) > limits.NESTING:
                raise limits.too_deep(f"{name}, row 1")
            packed, groups = path.stat().st_size, map(file.metadata.row_group, range(file.num_row_groups))
            limits.check_unpacked(name, packed, sum(group.total_byte_size for group in groups), limits.UNPACKED_RATIO)
            first, unpacked = 1, 0
            for batch in file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False):
                size = batch.nbytes
                unpacked += size  # The file's own figure counts a repeated value once.
                limits.check_unpacked(name, packed, unpacked, limits.UNPACKED_RATIO)
                for index in range(len(batch)) if size > limits.ROW_SIZE else ():
                    limits.check_row_size(f"{name}, row {first + index}", batch.slice(index, 1).nbytes)
                yield from enumerate(batch.to_pylist(), first)
                first += len(batch)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not a whole Parquet file: {first_line(error)}. Copy or write it again.") from None


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)
