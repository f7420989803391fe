"""Whether a stored evaluation still stands, if its judge is a function. Imports no torch.

A function may read anything: a rubric, another module, a variable, a service. No fingerprint can cover that, so its
earlier scores are trusted only once it has given them again.
"""

import math
from collections import defaultdict
from statistics import fmean, pstdev

from kfp_rlhf.trainer.data import PromptRow
from kfp_rlhf.trainer.rewards.function import Score
from kfp_rlhf.trainer.store import SAMPLES, Artifact

_ASKED_TWICE = 20  # Of the scores that have moved, to tell a changed judge from a random one.
_CHANCE = 3.5  # Standard errors.


def is_current(evaluation: Artifact, score: Score) -> bool:
    """Whether the judge still gives the stored scores.

    One that draws at random never does, and new draws would in time pass the gate by luck. It counts as changed only
    if the mean of a side's scores has moved by more than chance.
    """
    stored = [
        (side, PromptRow(row["prompt"], row.get("columns", {})), row[side], row[f"{side}_score"])
        for row in evaluation.rows(SAMPLES)
        for side in row
        if f"{side}_score" in row
    ]
    if any(then is None for *_, then in stored):  # It was not finite, which fails the gate.
        return False
    shifts: dict[str, list[float]] = defaultdict(list)
    moved = []
    for side, prompt, reply, then in stored:
        shifts[side].append((now := score(prompt, reply)) - then)
        if now != then:
            moved.append((prompt, reply, now))
    if not all(math.isfinite(now) for *_, now in moved):
        return False
    if all(score(prompt, reply) == now for prompt, reply, now in moved[:_ASKED_TWICE]):
        return not moved
    return all(abs(fmean(each)) <= _CHANCE * pstdev(each) / math.sqrt(len(each)) for each in shifts.values())
