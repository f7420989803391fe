"""Checks a cron expression, and translates it for KFP and Argo.

Both servers use robfig/cron, KFP its version 1 and Argo its version 3. Neither knows 7 for Sunday, KFP wants the
seconds first, and the two disagree on a step in a day field.
"""

import itertools
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from cronsim import CronSim, CronSimError

from kfp_rlhf.trainer.errors import InputError, suggest

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "minute": "0-59",
    "hour": "0-23",
    "day of the month": "1-31",
    "month": "1-12 or jan-dec",
    "weekday": "0-7 or sun-sat",
}
_VALUE = r"(\d+|[a-z]{3})"
_TERM = re.compile(rf"(\*|{_VALUE}(-{_VALUE})?)(/\d+)?")  # Leaves out L, W and #, which only cronsim knows.


@dataclass(frozen=True)
class Cron:
    fields: str  # Five fields that mean the same to cron, to Argo and, after the seconds, to KFP.

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return cls(_portable(text.strip().lower()))
        except ValueError as error:
            raise InputError(f"--cron '{text}': {error}") from None

    @classmethod
    def from_kfp(cls, six_fields: str) -> Self:
        return cls(six_fields.removeprefix("0 "))

    def for_kfp(self) -> str:
        return f"0 {self.fields}"

    def next_times(self, after: datetime | None = None, count: int = 3) -> list[datetime]:
        start = after.astimezone(UTC) if after else datetime.now(UTC)
        return list(itertools.islice(CronSim(self.fields, start), count))


def _portable(text: str) -> str:
    if text.startswith("@") and text not in _MACROS:
        raise ValueError(f"there is no such shorthand. {suggest(text, _MACROS)}")
    fields = ["*" if field == "*/1" else field for field in _MACROS.get(text, text).split()]
    if len(fields) != len(_FIELDS):
        raise ValueError(f"give five fields in quotes, with no seconds and no time zone: {', '.join(_FIELDS)}.")
    fields[4] = re.sub(r"(?<!sun)(?<!0)-sun", "-7", fields[4])  # Sunday ends the week in sat-sun.
    for place, field in enumerate(fields):
        _check_field(place, field)

    minute, hour, day, month, weekday = fields
    if "*" not in (day, weekday) and "*" in day + weekday:
        raise ValueError(
            "with a * inside one day field and the other set, KFP fires on days that match both, and Argo on days "
            "that match either. Leave one of them a plain *, or write a range (1-31/2) to mean either."
        )
    if re.search(r"(^|,)\w+/", weekday):
        raise ValueError("crons disagree on whether a step from one weekday reaches Sunday. Give a range, as in 1-5/2.")
    try:
        weekdays = CronSim(" ".join(fields), datetime.now(UTC)).weekdays
    except CronSimError:
        raise ValueError(f"it would never fire, since month {month} has no day {day}.") from None
    if "7" in weekday:
        weekday = ",".join(map(str, sorted({number % 7 for number in weekdays if isinstance(number, int)})))
    return f"{minute} {hour} {day} {month} {weekday}"


def _check_field(place: int, field: str) -> None:
    name, values = list(_FIELDS.items())[place]
    fault = ValueError(
        f"KFP and Argo cannot read '{field}' as the {name}. Use *, {values}, rising ranges, steps and lists."
    )
    if not all(_TERM.fullmatch(term) for term in field.split(",")):
        raise fault
    try:
        CronSim(" ".join(field if each == place else "*" for each in range(len(_FIELDS))), datetime.now(UTC))
    except CronSimError:
        raise fault from None
