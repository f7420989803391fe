"""Waiting for a server that is busy or away."""

import contextlib
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TypeVar

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.log import log

T = TypeVar("T")

OUTAGE_VARIABLE = "RLHF_OUTAGE_SECONDS"
_OUTAGE_SECONDS = 300  # Half of the time for which NCCL lets the other ranks wait.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_LONGEST_SILENCE, _SILENCE_OF_A_SINGLE_TRY = 60, 20

_default_seconds = _OUTAGE_SECONDS


class Outage(Exception):
    """A failure that waiting may outlast. The argument says what failed, without a full stop."""


def is_outage(status: int) -> bool:
    """Whether an HTTP status is one that a retry may outlast."""
    busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return status in busy or (status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED)


def request_timeout() -> float:
    """The seconds of silence after which one request counts as failed."""
    return min(_outage_seconds() or _SILENCE_OF_A_SINGLE_TRY, _LONGEST_SILENCE)


class Retrier:
    """Retries requests to one server. After the time limit, each later request gets one try, so clean-up is quick."""

    def __init__(self, remedy: str) -> None:
        self.remedy = remedy
        self.exhausted = False
        self.said_at = -math.inf

    def retry(self, attempt: Callable[[], T]) -> T:
        """Repeat an attempt for as long as it meets an outage. It must be safe to repeat after it took effect."""
        limit, since, pause = _outage_seconds(), math.inf, _FIRST_PAUSE
        while True:
            started = time.monotonic()
            try:
                result = attempt()
            except Outage as outage:
                now = time.monotonic()
                # The wait for an answer is part of the outage. The sound start of a long transfer is not.
                since = min(since, max(started, now - request_timeout()))
                left = since + limit - now
                if left <= 0 or self.exhausted:
                    self.exhausted = True
                    raise RlhfError(f"{outage}. {self.remedy}") from None
                if now - self.said_at >= 30:
                    self.said_at = now
                    log.info(f"{outage}. Trying again for up to {left:.0f} s.")
                time.sleep(min(left, pause * random.uniform(0.5, 1)))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.exhausted = False
                return result


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """For a command that a person waits for, to whom a server that is away is the answer."""
    global _default_seconds
    _default_seconds = 0
    try:
        yield
    finally:
        _default_seconds = _OUTAGE_SECONDS


def _outage_seconds() -> float:
    value = os.environ.get(OUTAGE_VARIABLE) or str(_default_seconds)
    if not value.isdecimal():
        raise InputError(f"{OUTAGE_VARIABLE} is '{value}', but it must be a whole number of seconds.")
    return int(value)
