"""What became of one setting's rows: told to the user, and held against the share that may be lost."""

from collections import Counter
from collections.abc import Sequence

from kfp_rlhf.trainer.config.prepare import FAULTY_FRACTION
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.data.clean import Row
from kfp_rlhf.trainer.data.records import Broken
from kfp_rlhf.trainer.errors import InputError

# Sound data has rows like these, so they count only against a share that the user has set.
_NO_FAULT = ("tie", "tool_calls", "single_reply", "unwanted_reply")
_SHOWN = 12
_RUINED_ROWS = 10  # A file with this many rows, all faulty, was written wrongly. A shorter one may be chance.


class Tally:
    def __init__(self, uris: Sequence[str], kind: str) -> None:
        self.kind = kind
        self.name = uris[0] if len(uris) == 1 else f"{uris[0]} (with {len(uris) - 1:,} more, read as one)"
        self.shapes: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._unread: dict[str, None] = {}
        self._sound: set[str] = set()  # The sources that have a row with no fault.
        self._faulty: dict[str, tuple[int, str]] = {}  # For the others, the number of rows and the first one's fault.

    def add(self, row: Row) -> None:
        self.shapes[row.shape if row.shape in self.shapes or len(self.shapes) < _SHOWN else "other shapes"] += 1
        if row.unread and len(self._unread) < _SHOWN:
            self._unread |= dict.fromkeys(row.unread)
        if row.dropped:
            self.dropped[row.dropped] += 1
            self._firsts.setdefault(row.dropped, _where(row))
        if row.dropped in (None, "too_many_replies", *_NO_FAULT):
            self._sound.add(row.source)
        elif row.source not in self._sound:
            count, first = self._faulty.get(row.source) or (0, f"{row.dropped} (first at {_where(row)})")
            self._faulty[row.source] = count + 1, first

    @property
    def usable(self) -> int:
        return self.shapes.total() - self.dropped.total()

    def reasons(self) -> str:
        return "; ".join(f"{count:,} {why} (first at {self._firsts[why]})" for why, count in self.dropped.most_common())

    def announce(self) -> None:
        found = ", ".join(f"{count:,} of {shape}" for shape, count in self.shapes.items()) or "none"
        unread = ", ".join(f"{name!r:.60}" for name in list(self._unread)[:_SHOWN])
        say(f"Read {self.kind} from {self.name}. Rows: {found}." + (unread and f" Columns not read: {unread}."))
        if self.dropped:
            say(f"Dropped from it: {self.reasons()}.")

    def require_at_most(self, fraction: float | None) -> None:
        lost = sum(count for why, count in self.dropped.items() if fraction is not None or why not in _NO_FAULT)
        allowed = FAULTY_FRACTION if fraction is None else fraction
        if lost and lost / self.shapes.total() > allowed:
            raise self._too_many(self.name, lost, self.shapes.total(), allowed, self.reasons())
        for uri, (count, first) in self._faulty.items():
            if uri not in self._sound and count >= _RUINED_ROWS and allowed <= FAULTY_FRACTION:
                raise self._too_many(uri, count, count, allowed, first)

    def _too_many(self, name: str, lost: int, total: int, allowed: float, reasons: str) -> InputError:
        return InputError(
            f"{name} loses {lost:,} of its {total:,} {self.kind}, and a share of {allowed:g} is allowed: {reasons}. "
            "Mend those rows, or raise --max-dropped-fraction of `rlhf prepare`, which then lists them all."
        )


def _where(row: Row) -> str:
    return row.place + (f": {row.raw.fault}" if isinstance(row.raw, Broken) else "")
