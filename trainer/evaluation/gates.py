"""The gate before PPO: whether a reward model is worth optimising against."""

import math
from collections.abc import Iterable

from kfp_rlhf.trainer.config import ArtifactType, Metrics, RewardGateSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.evaluation.checks import Check, reasons_of
from kfp_rlhf.trainer.store import Artifact, HeldoutNeed

MORE_DATA = "Add data, or raise heldout_fraction."
_BEYOND_CHANCE = 1.645  # Standard errors. The promotion gate comes later, so this one is a little kinder.


def require_heldout(prepared: Metrics, needs: Iterable[HeldoutNeed]) -> None:
    """A run that a gate is sure to refuse stops before it trains."""
    counts = [(prepared.get(need.kind, {}).get("heldout", 0), need) for need in needs]
    short = [f"{n} {need.kind}, where {need.setting} is {need.least}" for n, need in counts if n < need.least]
    if short:
        raise InputError(
            f"Too few rows are held out to pass the gates: {'; '.join(short)}. "
            "Add data, or raise prepare.heldout_fraction."
        )


def reward_metrics(uri: str) -> Metrics:
    artifact = Artifact.at(uri)
    if artifact is None or artifact.type is not ArtifactType.REWARD:
        raise InputError(
            f"{uri} is not an artifact of the reward stage, so it has no held-out metrics for the reward gate. "
            "To use it on trust, set `reward_gate: false`."
        )
    return artifact.metrics


def reward_gate(metrics: Metrics, limits: RewardGateSettings) -> list[str]:
    """The reasons for refusing, of which a model that passes has none."""
    return reasons_of(reward_checks(metrics, limits))


def reward_checks(metrics: Metrics, limits: RewardGateSettings) -> list[Check]:
    pairs, accuracy = metrics.get("heldout_pairs"), metrics.get("heldout_accuracy")
    low, _ = metrics.get("heldout_accuracy_interval") or (None, None)
    return [
        Check.of("The number of held-out pairs", pairs, "at least", limits.min_pairs, "min_pairs", MORE_DATA),
        Check.of("To beat chance, the lower end of the reward model's accuracy", low, "above", 0.5),
        Check.of("The reward model's accuracy", accuracy, "at least", limits.min_accuracy, "min_accuracy"),
        _beats_longer_wins(metrics, limits),
    ]


def _beats_longer_wins(metrics: Metrics, limits: RewardGateSettings) -> Check:
    name, setting, limit = 'Its margin over "longer wins"', "min_margin_over_longer", limits.min_margin_over_longer
    ours, longer = metrics.get("heldout_accuracy"), metrics.get("longer_wins_accuracy")
    if ours is None or longer is None or not math.isfinite(ours):
        return Check.of(name, None, "above", 0.0 if limit == "auto" else limit, setting)
    if limit != "auto":
        return Check.of(name, ours - longer, "at least", limit, setting)
    # An artifact of format 1 has no error. The two can disagree only on pairs that one of them gets wrong.
    error = metrics.get("margin_over_longer_error", math.sqrt((2 - ours - longer) / metrics["heldout_pairs"]))
    note = "It may have learned only length. Add pairs in which the shorter reply is better."
    margin = metrics.get("margin_over_longer", ours - longer)
    return Check.of(name, margin, "above", _BEYOND_CHANCE * error, setting, note)
