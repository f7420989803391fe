"""Refuse to rank the replies to a prompt by scores that are plainly on different scales."""

import math
from dataclasses import dataclass

from kfp_rlhf.trainer.data.columns import LABELS, as_flags
from kfp_rlhf.trainer.errors import InputError

_ENOUGH_SCORES = 20  # Fewer do not show a file's scale.
_RATIO = 10


@dataclass
class Scale:
    """The scores in one column of one source."""

    uri: str
    column: str
    low: float = math.inf
    high: float = -math.inf
    count: int = 0

    def add(self, score: float) -> None:
        self.low, self.high, self.count = min(self.low, score), max(self.high, score), self.count + 1

    @property
    def spread(self) -> float:
        return self.high - self.low

    @property
    def reach(self) -> float:
        return max(self.high, -self.low)


class Comparison:
    """The scales that have met in the replies to one prompt."""

    def __init__(self) -> None:
        self._column = ""
        self._extremes: list[Scale] = []

    def admit(self, scale: Scale, place: str) -> None:
        self._column = self._column or scale.column
        if scale.column != self._column and not {scale.column, self._column} <= set(LABELS):
            raise InputError(
                f"{place}: this reply has a '{scale.column}' and another to the same prompt has a '{self._column}', "
                "which cannot be compared. Give both on one scale in one column, or if they are on one already, add "
                f"{as_flags(f'{self._column}={scale.column}')}."
            )
        # Good and bad replies may have a file each. Those differ in their level, but hardly in their spread too.
        if scale.count < _ENOUGH_SCORES or not scale.spread or scale.column == "rank":
            return
        met = sorted([*self._extremes, scale], key=lambda each: each.spread)
        narrow, wide = self._extremes = [met[0], met[-1]]
        if wide.spread >= _RATIO * narrow.spread and wide.reach >= _RATIO * narrow.reach:
            raise InputError(
                f"{place}: this prompt has replies in {narrow.uri}, whose scores run from {narrow.low:g} to "
                f"{narrow.high:g}, and in {wide.uri}, whose scores run from {wide.low:g} to {wide.high:g}. Bring them "
                "to one scale, or if they are on one already, join the two files."
            )
