"""Ends a rank whose peer has gone silent. A lost node closes no connection, so a collective would wait half an hour.

Each rank counts up in the store where the ranks met, from a thread, however long its own step takes.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator
from datetime import timedelta

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.runtime.failure import report_failure

SILENCE_VARIABLE = "RLHF_SILENCE_SECONDS"
_SILENCE_SECONDS = 40
_TICKS = 20  # Silence is counted in ticks and not read off a clock, so that a pause of all ranks is none.
_DONE = b"done"


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    if "LOCAL_RANK" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield
        return
    value = os.environ.get(SILENCE_VARIABLE) or str(_SILENCE_SECONDS)
    if not value.isdecimal() or not int(value):
        raise InputError(f"{SILENCE_VARIABLE} is '{value}', but it must be a whole number of seconds, above 0.")
    heart = _Heartbeat(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(value))
    try:
        yield
        heart.done = True
    finally:
        heart.ended.set()
        heart.beating.join(heart.seconds / 4)


class _Heartbeat:
    def __init__(self, rank: int, size: int, seconds: int) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        self.connect = functools.partial(TCPStore, timeout=timedelta(minutes=30))
        self.rank, self.seconds = rank, seconds
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.keys = [f"rlhf/heartbeat/{attempt}/{each}" for each in range(size)]
        self.address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self.counts: list[bytes] = []  # Empty until every rank has begun.
        self.done = False  # Whether this rank has done its part, so that the others need not hear of it again.
        self.ended = threading.Event()
        # Two threads, since a request to a store on a lost node does not return.
        self.beating = threading.Thread(target=self._beat, daemon=True)
        self.beating.start()
        threading.Thread(target=self._listen, daemon=True).start()

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # Then all counts stand still.
            store = self.connect(*self.address)
            for count in itertools.count():
                store.set(self.keys[self.rank], str(count))
                if self.counts or store.check(self.keys):
                    self.counts = store.multi_get(self.keys)
                if self.ended.wait(self.seconds / _TICKS):
                    break
            if self.done:
                store.set(self.keys[self.rank], _DONE.decode())

    def _listen(self) -> None:
        heard: dict[int, tuple[bytes, int]] = {}  # A rank's count, and the tick at which it was new.
        for tick in itertools.count():
            if self.ended.wait(self.seconds / _TICKS):
                return
            for rank, count in enumerate(self.counts):
                if count == _DONE or rank not in heard or count != heard[rank][0]:
                    heard[rank] = count, tick
            if silent := [rank for rank, (_, since) in heard.items() if tick - since >= _TICKS]:
                # Its own count comes back through the store, on the first node.
                who = "The first node" if tick - heard[self.rank][1] > _TICKS / 2 else f"Rank {silent[0]}"
                report_failure(RlhfError(f"{who} gave no sign of life for {self.seconds} s. The same command resumes."))
                os._exit(RlhfError.exit_code)  # The main thread is in a collective, which no exception reaches.
