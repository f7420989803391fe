"""What became of one source's rows: told to the user, and held against the share that may be lost."""

from collections import Counter

from kfp_rlhf.trainer.config.prepare import FAULTY_FRACTION
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.data.clean import Row
from kfp_rlhf.trainer.data.records import Broken
from kfp_rlhf.trainer.errors import InputError

# Sound data has rows like these, so they count only against a share that the user has set.
_NO_FAULT = ("tie", "tool_calls", "single_reply", "unwanted_reply")
_SHOWN = 12


class Tally:
    def __init__(self, uri: str, kind: str) -> None:
        self.uri, self.kind = uri, kind
        self.shapes: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._unread: dict[str, None] = {}

    def add(self, row: Row) -> None:
        self.shapes[row.shape if row.shape in self.shapes or len(self.shapes) < _SHOWN else "other shapes"] += 1
        if row.unread and len(self._unread) < _SHOWN:
            self._unread |= dict.fromkeys(row.unread)
        if row.dropped:
            self.dropped[row.dropped] += 1
            self._firsts.setdefault(
                row.dropped, row.place + (f": {row.raw.fault}" if isinstance(row.raw, Broken) else "")
            )

    @property
    def usable(self) -> int:
        return self.shapes.total() - self.dropped.total()

    def reasons(self) -> str:
        return "; ".join(f"{count:,} {why} (first at {self._firsts[why]})" for why, count in self.dropped.most_common())

    def announce(self) -> None:
        found = ", ".join(f"{count:,} of {shape}" for shape, count in self.shapes.items()) or "none"
        unread = ", ".join(f"{name!r:.60}" for name in list(self._unread)[:_SHOWN])
        say(f"Read {self.kind} from {self.uri}. Rows: {found}." + (unread and f" Columns not read: {unread}."))
        if self.dropped:
            say(f"Dropped from it: {self.reasons()}.")

    def require_at_most(self, fraction: float | None) -> None:
        lost = sum(count for why, count in self.dropped.items() if fraction is not None or why not in _NO_FAULT)
        allowed = FAULTY_FRACTION if fraction is None else fraction
        if lost and lost / self.shapes.total() > allowed:
            raise InputError(
                f"{self.uri} loses {lost:,} of its {self.shapes.total():,} {self.kind}, and a share of {allowed:g} is "
                f"allowed: {self.reasons()}. Mend those rows, or raise --max-dropped-fraction of `rlhf prepare`, "
                "which then lists them all."
            )
