"""Takes out of a win rate what a judge gave for length alone.

AlpacaEval reads a regression on length at a difference of zero. That refuses a model which has learned to answer where
another brushed people off, and it cannot tell length from merit when every reply has grown alike.
So there are two controls.
"""

import itertools
import statistics
from collections.abc import Sequence

from kfp_rlhf.trainer.evaluation.samples import CANDIDATE, Sample, words
from kfp_rlhf.trainer.evaluation.statistics import sign


def padded(short: str, long: str) -> str | None:
    """The shorter reply, repeated up to the other's length. The longer one wins only if it beats this too."""
    needed, count, size = len(words(long)), len(words(short)), len(short)
    if not 0 < count < needed:
        return None
    added = []
    for piece in itertools.cycle(short.split()):
        if count >= needed and size >= len(long):
            break
        added.append(piece)
        count, size = count + len(words(piece)), size + 1 + len(piece)
    return " ".join([short, *added])


def length_discount(samples: Sequence[Sample], rival: str) -> float:
    """The win rate that a regression on length gives to growth beyond that of the good replies, if there are any."""
    growth = [_growth(sample[CANDIDATE], sample[rival]) for sample in samples]
    kinds = {sample["reference_kind"] for sample in samples if "reference" in sample}
    if not kinds or len(set(growth)) < 2:
        return 0.0
    earned = max(
        statistics.fmean(
            _growth(each["reference"], each[rival]) for each in samples if each.get("reference_kind") == kind
        )
        for kind in kinds
    )
    won = [sign(sample["against"][rival]["controlled_margin"]) / 2 for sample in samples]
    slope = statistics.linear_regression(growth, won).slope
    return max(0.0, slope) * max(0.0, statistics.fmean(growth) - max(0.0, earned))


def _growth(text: str, other: str) -> float:
    ours, theirs = len(words(text)), len(words(other))
    return (ours - theirs) / max(1, ours + theirs)
