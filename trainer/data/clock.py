"""The moment that a chat template takes for now. It stands still, so that all of a run's rows get the same date."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from datetime import datetime

_clocks: list[Callable[[], datetime]] = [functools.cache(datetime.now)]


def now() -> datetime:
    return _clocks[-1]()


@contextlib.contextmanager
def stopped_at(moment: Callable[[], datetime]) -> Iterator[None]:
    """`moment` is called once, and only if a template asks for the date."""
    _clocks.append(functools.cache(moment))
    try:
        yield
    finally:
        _clocks.pop()
