"""Choosing among evaluated candidates, and putting the best into production."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kfp_rlhf.components.release.card import model_card
from kfp_rlhf.trainer.config import ArtifactType
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import Artifact, HistoryEntry, Location, Registry, Run
from kfp_rlhf.trainer.store.lineage import candidate_name, descent

_WITHDRAWN = "It was rolled back, or comes from a model that was. Only `rlhf rollback --to VERSION` restores one."
_OVERTAKEN = "It was judged against a model that is not the one in production now."


@dataclass(frozen=True)
class Decision:
    evaluation: Artifact  # Of the best candidate.
    entry: HistoryEntry | None = None
    reasons: list[str] = field(default_factory=list)
    settled: bool = True  # False when the candidate deserves another evaluation, against the new production model.

    def __str__(self) -> str:
        if self.entry:
            return f"Promoted {self.entry.model} as version {self.entry.version}."
        return " ".join(["Not promoted.", *self.reasons])


def promote(root: Location, evaluations: Sequence[Artifact], run: Run | None = None) -> Decision:
    """Of the candidates that pass all their evaluations, promotes the one with the highest win rate in its first."""
    candidates: dict[str, list[Artifact]] = {}
    for evaluation in evaluations:
        if evaluation.type is not ArtifactType.EVALUATION:
            raise InputError(f"{evaluation.uri} is a {evaluation.manifest.stage} artifact. Give an evaluation.")
        candidates.setdefault(evaluation.input("model").content, []).append(evaluation)
    ranked = sorted((own[0] for own in candidates.values()), key=_strength, reverse=True)
    registry, run_uri = Registry(root), run.location.uri if run else None
    if entry := registry.promotion_by(run_uri):
        return Decision(Artifact.open(entry.evaluation), entry)  # This step is being retried.

    # One run's candidates are near copies of each other, so a rollback of one, or of its parent, counts against all.
    lines = {model.content for each in ranked for model in descent(each.input("model"))}
    if lines & registry.withdrawn():
        return Decision(ranked[0], reasons=[_WITHDRAWN])

    objections = [_objections(candidates[each.input("model").content], registry) for each in ranked]
    if all(objections):
        steps = {record.uri: step for step, record in run.records().items()} if run else {}
        reasons = [
            f"The {candidate_name(evaluation, steps)} model: {reason}" if len(ranked) > 1 else reason
            for evaluation, own in zip(ranked, objections, strict=True)
            for reason in own
        ]
        return Decision(ranked[0], reasons=reasons, settled=not any(_OVERTAKEN in own for own in objections))
    best = ranked[objections.index([])]
    entry = registry.promote(best, lambda version: model_card(best, version), run_uri)
    return Decision(best, entry) if entry else Decision(best, reasons=[_OVERTAKEN], settled=False)


def _strength(evaluation: Artifact) -> tuple[float, float]:
    metrics = evaluation.metrics
    return metrics["win_rate"] or 0.0, metrics["candidate"]["score"] or 0.0


def _objections(evaluations: Sequence[Artifact], registry: Registry) -> list[str]:
    """The reasons not to promote the one candidate of these evaluations."""
    production = registry.production
    if production and evaluations[0].input("model").content == production.content:
        return ["It is in production already."]
    overtaken = production and any(each.input("baseline").content != production.content for each in evaluations)
    reasons = dict.fromkeys(reason for each in evaluations for reason in each.metrics["reasons"])
    return [*reasons, *([_OVERTAKEN] if overtaken else [])]
