"""What the report shows of an evaluation's gate: every check, the slices, and the replies that most need a look."""

from collections.abc import Sequence
from typing import NamedTuple

from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.evaluation.checks import FAILED, NOT_CHECKED, OFF, PASSED, Check
from kfp_rlhf.trainer.evaluation.degeneration import FAULTS
from kfp_rlhf.trainer.evaluation.promotion_gate import checks_among
from kfp_rlhf.trainer.evaluation.regression import CaseRow, drop_check_name
from kfp_rlhf.trainer.evaluation.samples import BASELINE, CANDIDATE, Sample
from kfp_rlhf.trainer.store import SAMPLES, SUITES, Artifact

_SHOWN = 6  # Replies of each sort.
_CASES_SHOWN = 100
_ORDER = (FAILED, NOT_CHECKED, PASSED, OFF)


class GateReport(NamedTuple):
    checks: list[Check]
    slices: list[Metrics]
    losses: list[Sample]
    forgotten: list[Sample]
    broken: list[Sample]
    suites: list[Metrics]
    regressed: list[CaseRow]

    @property
    def passed(self) -> bool:
        return all(check.verdict != FAILED for check in self.checks)


def gate_report(evaluation: Artifact, candidates: int) -> GateReport:
    metrics = evaluation.metrics
    samples = [sample for sample in evaluation.rows(SAMPLES) if "against" in sample]
    lost = [sample for sample in samples if (sample["against"][BASELINE].get("margin") or 0) < 0]
    return GateReport(
        in_order(checks_among(metrics, candidates)),
        sorted(metrics.get("slices", []), key=lambda part: not part["reasons"]),
        sorted(lost, key=lambda sample: sample["against"][BASELINE]["margin"])[:_SHOWN],
        [sample for sample in samples if sample["against"][BASELINE]["forgotten_words"]][:_SHOWN],
        [sample for sample in samples if _is_broken(sample, CANDIDATE) and not _is_broken(sample, BASELINE)][:_SHOWN],
        metrics.get("suites", []),
        _regressed(evaluation),
    )


def _regressed(evaluation: Artifact) -> list[CaseRow]:
    """The cases that have regressed, and the worst others of each suite whose mean score refuses."""
    rows = evaluation.rows(SUITES) if evaluation.files(SUITES) else []
    rows.sort(key=lambda row: (row[CANDIDATE]["score"] or 0) - (row[BASELINE]["score"] or 0))
    shown = [row for row in rows if row.get("regressed")][:_CASES_SHOWN]
    failed = {check["name"] for check in evaluation.metrics.get("checks", ()) if check["verdict"] == FAILED}
    worse = [row for row in rows if (row[CANDIDATE]["score"] or 0) < (row[BASELINE]["score"] or 0)]
    for suite in dict.fromkeys(row["suite"] for row in worse if drop_check_name(row["suite"]) in failed):
        shown += [row for row in worse if row["suite"] == suite and not row.get("regressed")][:_SHOWN]
    return [
        row | {BASELINE: _example(row[BASELINE], False), CANDIDATE: _example(row[CANDIDATE], True)} for row in shown
    ]


def _example(side: Metrics, failing: bool) -> Metrics:
    """A side's score, with a reply that fails or one that passes."""
    faults = side.get("faults", [None])
    index = next((index for index, fault in enumerate(faults) if bool(fault) == failing), 0)
    return {"score": side["score"], "reply": side["replies"][index], "fault": faults[index]}


def in_order(checks: Sequence[Check]) -> list[Check]:
    """Those that need a look come first."""
    return sorted(checks, key=lambda check: _ORDER.index(check.verdict))


def _is_broken(sample: Sample, side: str) -> bool:
    return not sample["replies"][side]["stopped"] or any(has_it(sample, side) for _, has_it in FAULTS.values())
