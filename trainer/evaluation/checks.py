"""A check of a gate: a value, its limit, and the verdict."""

import math
import operator
from typing import Literal, NamedTuple, Self

Test = Literal["above", "at least", "at most"]
PASSED, FAILED, OFF, NOT_CHECKED = "passed", "failed", "off", "not checked"

_TESTS = {"above": operator.gt, "at least": operator.ge, "at most": operator.le}


class Check(NamedTuple):
    name: str  # The subject of a sentence.
    verdict: str
    value: float | None = None
    test: Test | None = None
    limit: float | None = None
    setting: str | None = None  # That sets the limit.
    note: str = ""  # What to do about a failure, or why the check could not be made.

    @classmethod
    def of(
        cls, name: str, value: float | None, test: Test, limit: float | None, setting: str | None = None, note: str = ""
    ) -> Self:
        """A check with no limit is off. One with a limit fails if its value is missing or not finite."""
        value = value if value is not None and math.isfinite(value) else None
        if limit is None:
            return cls(name, OFF, value, setting=setting)
        # 0.7 - 0.6 is not at least 0.1 until it is rounded.
        holds = value is not None and _TESTS[test](round(value, 9), round(limit, 9))
        return cls(name, PASSED if holds else FAILED, value, test, limit, setting, "" if holds else note)

    @property
    def reason(self) -> str:
        if self.value is None:
            return f"{self.name} is missing or not finite."
        return f"{self.name} is {self.value:.4g}, and must be {self.test} {self.limit:.4g}. {self.note}".rstrip()


def reasons_of(checks: list[Check]) -> list[str]:
    return [check.reason for check in checks if check.verdict == FAILED]
