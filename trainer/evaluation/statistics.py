"""Held-out metrics, with their uncertainty."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist, fmean

from kfp_rlhf.trainer.config import Metrics

_Z = NormalDist().inv_cdf(0.975)
_CONFIDENCE_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def wilson_interval(rate: float, count: int) -> list[float]:
    """The 95% Wilson score interval, which stays honest for few trials and for rates near 0 or 1."""
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return [max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)]


def mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def comparison_metrics(margins: Sequence[float]) -> Metrics:
    """The win rate, from the candidate's score minus the baseline's for each prompt. A tie is half a win."""
    rate = mean([0.5 if margin == 0 else margin > 0 for margin in margins])
    interval = None if rate is None else wilson_interval(rate, len(margins))
    return {"prompts": len(margins), "ties": margins.count(0), "win_rate": rate, "win_rate_interval": interval}


def preference_metrics(margins: Sequence[float], length_margins: Sequence[int]) -> Metrics:
    """A reward model's metrics, from each pair's chosen less rejected score and length. A tie is never correct."""
    if not margins:
        absent = ("heldout_accuracy", "heldout_accuracy_interval", "longer_wins_accuracy", "heldout_margin")
        return {"heldout_pairs": 0, **dict.fromkeys(absent), "calibration_table": []}
    accuracy = fmean(margin > 0 for margin in margins)
    return {
        "heldout_pairs": len(margins),
        "heldout_accuracy": accuracy,
        "heldout_accuracy_interval": wilson_interval(accuracy, len(margins)),
        "longer_wins_accuracy": fmean(margin > 0 for margin in length_margins),
        "heldout_margin": fmean(margins),
        "calibration_table": calibration_table(margins),
    }


def calibration_table(margins: Sequence[float]) -> list[Metrics]:
    """Pairs by how sure the model is of its pick, and how often that pick is right."""
    picks = [(1 / (1 + math.exp(-abs(margin))), margin > 0) for margin in margins]
    table = []
    for low, high in pairwise(_CONFIDENCE_EDGES):
        inside = [(sure, right) for sure, right in picks if low <= sure < high or sure == high == 1]
        confidence, accuracy = mean([sure for sure, _ in inside]), mean([right for _, right in inside])
        table.append({"range": [low, high], "pairs": len(inside), "confidence": confidence, "accuracy": accuracy})
    return table
