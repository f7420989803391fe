"""Whether a candidate does worse than the baseline on a suite, by more than sampling explains. Imports no torch."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.config.promotion_gate import PromotionGateSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.evaluation.checks import OFF, Check
from kfp_rlhf.trainer.evaluation.samples import BASELINE, CANDIDATE
from kfp_rlhf.trainer.evaluation.statistics import critical_value, variance

# A row of suites.jsonl: the `suite`, its `content` hash, the `case`, its `prompt`, and whether it `regressed`. The
# `candidate` and the `baseline` each have their `replies`, the `faults` of each, and a `score`.
CaseRow = dict[str, Any]

# All the cases share this chance of a false alarm. The suites' mean scores share as much again.
_FALSE_ALARMS = 0.0125


def has_regressed(ours: int, theirs: int, draws: int, cases: int) -> bool:
    """Fisher's exact test, one-sided, on how many of each model's draws passed one of so many cases."""
    passed = ours + theirs
    as_few = sum(math.comb(draws, count) * math.comb(draws, passed - count) for count in range(ours + 1))
    return as_few / math.comb(2 * draws, passed) <= _FALSE_ALARMS / cases


def require_enough_draws(draws: int, cases: int) -> None:
    least = next(count for count in range(1, 64) if has_regressed(0, count, count, cases))
    if draws < least:
        raise InputError(
            f"With suite_draws at {draws}, even a case that always fails could be chance. Set it to {least} or more."
        )


def summary(name: str, rows: Sequence[CaseRow], suites: int) -> Metrics:
    """What the gate needs of one of so many suites, under any limits."""
    drops = [row[BASELINE]["score"] - row[CANDIDATE]["score"] for row in rows]
    return {
        "name": name,
        "cases": len(rows),
        "regressed": sum(row["regressed"] for row in rows) if "regressed" in rows[0] else None,
        **{side: fmean(row[side]["score"] for row in rows) for side in (CANDIDATE, BASELINE)},
        "drop": fmean(drops),
        "chance": critical_value(2 * suites) * math.sqrt(variance(drops, around=0) / len(drops)),
    }


def suite_checks(suites: Sequence[Metrics], limits: PromotionGateSettings) -> Iterator[Check]:
    if not suites:
        yield Check("The number of regressed cases", OFF, setting="suite", note="There is no suite.")
    for suite in suites:
        yield from checks_of(suite, limits)


def checks_of(suite: Metrics, limits: PromotionGateSettings) -> Iterator[Check]:
    if suite["regressed"] is not None:
        name = f"The number of regressed cases in the suite {suite['name']}"
        yield Check.of(name, suite["regressed"], "at most", limits.max_regressed_cases, "max_regressed_cases")
    most = (suite["chance"] or 0.0) if limits.max_suite_drop == "auto" else limits.max_suite_drop
    yield Check.of(drop_check_name(suite["name"]), suite["drop"], "at most", most, "max_suite_drop")


def drop_check_name(suite: str) -> str:
    return f"The drop in the mean score of the suite {suite}"
