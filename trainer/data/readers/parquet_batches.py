"""Decode a Parquet file in batches, and hold each to the limits before it becomes Python's objects."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.header import first_repeat
from kfp_rlhf.trainer.errors import InputError, first_line

_CATEGORICAL_ROWS = 8192  # pyarrow copies all of a column's categories into each batch.


def batches(name: str, path: Path, packed: int, rows: int) -> Iterator[pa.RecordBatch]:
    """None is larger than one row may be. `packed` is the size of the file as the user has it."""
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
    except MemoryError:  # Arrow's is an ArrowException too.
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if "bad_alloc" in str(error) or "Out of memory" in str(error):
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


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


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
