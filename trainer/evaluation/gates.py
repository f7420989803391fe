"""The two gates. Each gives its reasons for refusing, and none when it lets a model pass."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from kfp_rlhf.trainer.config import ArtifactType, Metrics, RewardGateSettings
from kfp_rlhf.trainer.config.stages.evaluate import EvaluateSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import Artifact, HeldoutNeed

_TESTS = {"above": operator.gt, "at least": operator.ge, "at most": operator.le}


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
    """Whether a reward model is worth optimising against."""
    accuracy, longer_wins = _metric(metrics, "heldout_accuracy"), _metric(metrics, "longer_wins_accuracy")
    low = _metric(metrics, "heldout_accuracy_interval", 0)
    return [
        *_enough("pairs", _metric(metrics, "heldout_pairs"), limits.min_pairs),
        *_require("To beat chance, the lower end of the reward model's accuracy", low, "above", 0.5),
        *_require("The reward model's accuracy", accuracy, "at least", limits.min_accuracy),
        *_require('Its margin over "longer wins"', accuracy - longer_wins, "at least", limits.min_margin_over_longer),
    ]


def promotion_gate(metrics: Metrics, limits: EvaluateSettings) -> list[str]:
    """Whether a candidate is better than its baseline, and has not bought its wins with some harm."""

    def sides(name: str) -> tuple[float, float]:
        return _metric(metrics, "candidate", name), _metric(metrics, "baseline", name)

    (length, old_length), (stops, old_stops) = sides("response_length"), sides("stop_rate")
    low, over_base = _metric(metrics, "win_rate_interval", 0), _metric(metrics, "base", "win_rate")
    return [
        *_enough("prompts", _metric(metrics, "prompts"), limits.min_prompts),
        *_require("The gain in the judge's mean score", operator.sub(*sides("score")), "above", -math.inf),
        *_require("The lower end of the win rate", low, "above", limits.min_win_rate),
        *_require("The win rate against the base model", over_base, "at least", 0.5 if "base" in metrics else None),
        *_require("The KL from the baseline", _metric(metrics, "kl"), "at most", limits.max_kl),
        *_require(
            "The growth in reply length", length / (old_length or math.nan) - 1, "at most", limits.max_length_growth
        ),
        *_require("The stop rate", stops, "at least", limits.min_stop_rate),
        *_require("The drop in stop rate", old_stops - stops, "at most", limits.max_stop_rate_drop),
        *_require(
            "The rise in held-out loss", operator.sub(*sides("heldout_loss")), "at most", limits.max_loss_increase
        ),
    ]


def _metric(metrics: Metrics, *path: str | int) -> float:
    """A metric that is missing is NaN, and so is whatever is worked out from it."""
    try:
        found: Any = metrics
        for key in path:
            found = found[key]
        return float(found)
    except (LookupError, TypeError):
        return math.nan


def _enough(rows: str, count: float, least: int) -> Iterator[str]:
    for reason in _require(f"The number of held-out {rows}", count, "at least", least):
        yield f"{reason} Add data, or raise heldout_fraction."


def _require(what: str, value: float, test: str, limit: float | None) -> Iterator[str]:
    if limit is None:
        return
    if not math.isfinite(value):
        yield f"{what} is missing or not finite."
    elif not _TESTS[test](round(value, 9), limit):  # 0.7 - 0.6 is not at least 0.1 until it is rounded.
        yield f"{what} is {value:.4g}, and must be {test} {limit:g}."
