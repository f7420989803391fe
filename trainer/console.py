"""Progress and notices, on standard error: bars on a terminal, plain lines in a log.

Everything passes through `emit` as a small record. A process whose output another one reads (a pipeline step under
`rlhf run`) writes the records as they are, and its reader shows them.
"""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from kfp_rlhf.trainer.masking import masked

RELAY_VARIABLE = "RLHF_RELAY"
RELAY_PREFIX = "rlhf-event "
_SECONDS_BETWEEN_LINES = 10.0

Event = dict[str, Any]


def say(text: str) -> None:
    emit({"event": "say", "text": masked(text)})


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function to call with the amount of work just done, and any figures to show beside it."""

    def advance(amount: int = 1, figures: Mapping[str, float] | None = None) -> None:
        nonlocal done
        done += amount
        text = "  ".join(f"{name} {round(value, 6):z.4g}" for name, value in (figures or {}).items())
        emit({"event": "progress", "label": label, "done": done, "total": total, "text": text})

    advance(0)
    try:
        yield advance
    finally:
        emit({"event": "close", "label": label})


def emit(event: Event) -> None:
    # Only the leader speaks. A launcher's RANK numbers pods, and torchrun's, which LOCAL_RANK comes with, processes.
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK") != "0":
        return
    if os.environ.get(RELAY_VARIABLE):
        sys.stderr.write(f"\n{RELAY_PREFIX}{json.dumps(event)}\n")  # In one piece, so no other line cuts in.
        sys.stderr.flush()
    else:
        show(event)


def show(event: Event) -> None:
    display = _bars() if sys.stderr.isatty() else _lines()
    if event["event"] == "say":
        display.say(event["text"])
    elif event["event"] == "progress":
        display.update(event["label"], event["done"], event["total"], event["text"])
    elif event["event"] == "close":
        display.close(event["label"])
    elif event["event"] == "failed":
        display.say(f"Error: {event['message']}")


class _Lines:
    def __init__(self) -> None:
        self.shown_at: dict[str, float] = {}

    def say(self, text: str) -> None:
        print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)

    def update(self, label: str, done: int, total: int, text: str) -> None:
        now = time.monotonic()
        overdue = now - self.shown_at.setdefault(label, now) >= _SECONDS_BETWEEN_LINES
        if overdue or (text and done in (1, total)):
            self.shown_at[label] = now
            self.say(f"{label} {done}/{total}  {text}".rstrip())

    def close(self, label: str) -> None:
        self.shown_at.pop(label, None)


class _Bars:
    def __init__(self) -> None:
        self.tasks: dict[str, TaskID] = {}
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[text]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=600,
        )

    def say(self, text: str) -> None:
        self.bars.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def update(self, label: str, done: int, total: int, text: str) -> None:
        if label not in self.tasks:
            self.bars.start()
            self.tasks[label] = self.bars.add_task(label, total=total, completed=done, text=text)
        self.bars.update(self.tasks[label], completed=done, text=text)

    def close(self, label: str) -> None:
        if label in self.tasks:
            self.bars.remove_task(self.tasks.pop(label))
        if not self.tasks:
            self.bars.stop()


_lines = functools.cache(_Lines)
_bars = functools.cache(_Bars)
