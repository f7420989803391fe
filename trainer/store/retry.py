"""Retries requests to a server that is busy or down."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.log import log

T = TypeVar("T")

OUTAGE_VARIABLE = "RLHF_OUTAGE_SECONDS"
_OUTAGE_SECONDS = 300  # Half of the time for which NCCL lets the other ranks wait.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_LONGEST_TIMEOUT, _TIMEOUT_WITHOUT_RETRIES = 60, 20

_default_seconds = _OUTAGE_SECONDS


class Outage(Exception):
    """A failure that a retry may mend. The argument says what failed, without a full stop."""


def is_outage(status: int) -> bool:
    """Whether an HTTP status is one that a retry may mend."""
    busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return status in busy or (status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED)


def request_timeout() -> float:
    """The seconds of silence after which one request counts as failed."""
    return min(_outage_seconds() or _TIMEOUT_WITHOUT_RETRIES, _LONGEST_TIMEOUT)


class Retrier:
    """Retries requests to one server. After the time limit, each later request gets one try, so clean-up is quick."""

    def __init__(self, remedy: str) -> None:
        self.remedy = remedy
        self.exhausted = False
        self.logged_at = -math.inf

    def retry(self, attempt: Callable[[], T]) -> T:
        """Repeat an attempt for as long as it meets an outage. It must be safe to repeat after it took effect."""
        limit, started, deadline = _outage_seconds(), time.monotonic(), math.inf
        backoff = wait_random_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)

        def seconds_left() -> float:
            nonlocal deadline
            # The wait for an answer counts as part of the outage. The good start of a long transfer does not.
            deadline = min(deadline, max(started, time.monotonic() - request_timeout()) + limit)
            return deadline - time.monotonic()

        def report(state: RetryCallState) -> None:
            if state.outcome and time.monotonic() - self.logged_at >= 30:
                self.logged_at = time.monotonic()
                log.info(f"{state.outcome.exception()}. Trying again for up to {seconds_left():.0f} s.")

        try:
            result = Retrying(
                retry=retry_if_exception_type(Outage),
                wait=lambda state: max(0, min(backoff(state), seconds_left())),
                stop=lambda _: self.exhausted or seconds_left() <= 0,
                before_sleep=report,
                reraise=True,
            )(attempt)
        except Outage as outage:
            self.exhausted = True
            raise RlhfError(f"{outage}. {self.remedy}") from None
        self.exhausted = False
        return result


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Turn retries off by default, for a command that should say at once that a server is down."""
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
