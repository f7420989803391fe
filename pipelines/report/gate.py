"""What the report shows of an evaluation's gate: every check, the slices, and the replies that most need a look."""

from collections.abc import Sequence
from typing import NamedTuple

from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.evaluation.checks import FAILED, NOT_CHECKED, OFF, PASSED, Check
from kfp_rlhf.trainer.evaluation.degeneration import FAULTS
from kfp_rlhf.trainer.evaluation.promotion_gate import checks_among
from kfp_rlhf.trainer.evaluation.samples import BASELINE, CANDIDATE, Sample
from kfp_rlhf.trainer.store import SAMPLES, Artifact

_SHOWN = 6  # Replies of each sort.
_ORDER = (FAILED, NOT_CHECKED, PASSED, OFF)


class GateReport(NamedTuple):
    checks: list[Check]
    slices: list[Metrics]
    losses: list[Sample]
    forgotten: list[Sample]
    broken: list[Sample]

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
    )


def in_order(checks: Sequence[Check]) -> list[Check]:
    """Those that need a look come first."""
    return sorted(checks, key=lambda check: _ORDER.index(check.verdict))


def _is_broken(sample: Sample, side: str) -> bool:
    return not sample["replies"][side]["stopped"] or any(has_it(sample, side) for _, has_it in FAULTS.values())
