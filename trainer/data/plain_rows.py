"""A source's rows, after the user's transform and mapping, and out of whatever they were wrapped in."""

import itertools
import time
from collections.abc import Iterator
from typing import TypeVar

from kfp_rlhf.trainer.config import ReadOptions
from kfp_rlhf.trainer.config.columns import Transform
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.formats import RawRow, raw_row, read_raw_rows
from kfp_rlhf.trainer.data.readers.json_rows import DECODER
from kfp_rlhf.trainer.data.records import Broken, Fields, RowError
from kfp_rlhf.trainer.data.shapes.dialects import unwrapped
from kfp_rlhf.trainer.data.shapes.exports import from_label_studio
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.errors import InputError

T = TypeVar("T")

_TRANSFORMED_AT_ONCE, _READ_AHEAD, _BATCH_SECONDS = 256, 32, 0.01


class LeftOut(dict[str, object]):
    """A raw row for which the transform gave none."""


# A row's budget, in which its pairs count as rows, its place, a note on how it was stored, and its fields.
PlainRow = tuple[limits.Budget, str, str, Fields | Broken]


class PlainRows:
    """One pass over some sources. A transform may remember rows within it."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.transform = options.start_transform and options.start_transform()

    def of(self, source: Source) -> Iterator[PlainRow]:
        for name, path in source.files():
            budget, rows = limits.Budget(name, path.stat().st_size), read_raw_rows(name, path, self.options)
            for place, form, fields in _transformed(rows, self.transform, budget) if self.transform else rows:
                if type(fields) is not dict:
                    yield budget, place, f" ({form})", fields
                    continue
                if "annotations" in fields:
                    fields = from_label_studio(fields)
                fields, mapping = self.options.apply(place, fields)
                note = f" ({form}, with {mapping})" if mapping else f" ({form})"
                try:
                    plain = unwrapped(fields)
                except RowError as fault:
                    raise InputError(f"{place}: {fault}") from None
                if len(plain) == 1:
                    yield budget, place, plain[0][1] + note, plain[0][0]
                    continue
                for number, (inner, wrapping) in enumerate(plain, 1):
                    budget.add_expanded(len(str(inner)))
                    yield budget, f"{place}, item {number}", wrapping + note, inner


def in_batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    """Items that are slow to make are large, so a batch also ends after a short time."""
    batch, end = [], time.monotonic() + _BATCH_SECONDS
    for item in items:
        batch.append(item)
        if len(batch) == size or time.monotonic() > end:
            yield batch
            batch, end = [], time.monotonic() + _BATCH_SECONDS
    yield batch


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Working on a batch at a time is faster, since the processor's caches then hold one step's code and rows."""
    return itertools.chain.from_iterable(in_batches(items, _READ_AHEAD))


def _transformed(rows: Iterator[RawRow], transform: Transform, budget: limits.Budget) -> Iterator[RawRow]:
    for batch in in_batches(rows, _TRANSFORMED_AT_ONCE):
        results = iter(transform([(row.place, row.fields) for row in batch if not isinstance(row.fields, Broken)]))
        for row in batch:
            if isinstance(row.fields, Broken):
                yield row
            elif not (texts := next(results)):
                yield row._replace(fields=LeftOut(row.fields))
            else:
                budget.add_expanded(sum(map(len, texts)))
                for number, text in enumerate(texts, 1):
                    place = f"{row.place}, result {number}" if len(texts) > 1 else row.place
                    yield raw_row(place, f"{row.format}, transformed", _decoded(place, text))


def _decoded(place: str, text: str) -> object:
    limits.check_row_size(place, len(text))
    limits.check_values(place, limits.json_values(text))
    try:
        row = DECODER.decode(text)
    except ValueError as error:  # The keys 1 and "1" are the same in JSON.
        return Broken(str(error), text)
    if limits.is_too_deep(row):
        raise limits.too_deep(place)
    return row
