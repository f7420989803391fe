"""Choosing among evaluated candidates, and putting the best into production."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kfp_rlhf.components.card import model_card
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.lineage import candidate_name, descent
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.registry import Entry, Registry

_WITHDRAWN = "It was rolled back, or comes from a model that was. Only `rlhf rollback --to VERSION` restores one."
_OVERTAKEN = "It was judged against a model that is not the one in production now."


@dataclass(frozen=True)
class Decision:
    evaluation: Artifact  # Of the best candidate.
    entry: Entry | None = None
    reasons: list[str] = field(default_factory=list)
    settled: bool = True  # False when the candidate deserves another evaluation, against the new production model.

    def __str__(self) -> str:
        if self.entry:
            return f"Promoted {self.entry.model} as version {self.entry.version}."
        return " ".join(["Not promoted.", *self.reasons])


def promote(root: Location, evaluations: Sequence[Artifact], run: str | None = None) -> Decision:
    """Of the candidates with nothing against them, the one with the highest win rate goes into production."""
    for evaluation in evaluations:
        if evaluation.manifest.stage != "evaluate":
            raise InputError(f"{evaluation.uri} is a {evaluation.manifest.stage} artifact. Give an evaluation.")
    ranked = sorted(evaluations, key=_strength, reverse=True)
    registry = Registry(root)
    if entry := registry.promotion_by(run):
        return Decision(Artifact.open(entry.evaluation), entry)  # This step is being retried.

    # One run's candidates are near copies of each other, so a rollback of one, or of its parent, counts against all.
    lines = {model.content for each in ranked for model in descent(each.input("model"))}
    if lines & registry.withdrawn():
        return Decision(ranked[0], reasons=[_WITHDRAWN])

    objections = [_objections(evaluation, registry) for evaluation in ranked]
    if all(objections):
        reasons = [
            f"The {candidate_name(evaluation)} model: {reason}" if len(ranked) > 1 else reason
            for evaluation, own in zip(ranked, objections, strict=True)
            for reason in own
        ]
        return Decision(ranked[0], reasons=reasons, settled=not any(_OVERTAKEN in own for own in objections))
    best = ranked[objections.index([])]
    entry = registry.promote(best, lambda version: model_card(best, version), run)
    return Decision(best, entry) if entry else Decision(best, reasons=[_OVERTAKEN], settled=False)


def _strength(evaluation: Artifact) -> tuple[float, float]:
    metrics = evaluation.metrics
    return metrics["win_rate"] or 0.0, metrics["candidate"]["score"] or 0.0


def _objections(evaluation: Artifact, registry: Registry) -> list[str]:
    candidate, baseline = evaluation.input("model"), evaluation.input("baseline")
    production = registry.production
    if production and candidate.content == production.content:
        return ["It is in production already."]
    overtaken = production is not None and baseline.content != production.content
    return [*evaluation.metrics["reasons"], *([_OVERTAKEN] if overtaken else [])]
