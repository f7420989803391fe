"""What a candidate has lost of the held-out good replies. No judge has a say in it.

The loss on those replies would not do. It also rises when a model learns a new greeting, or stops giving the bad
replies that a log holds beside the good ones. So both measures read only the words that belong to a reply's own prompt.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kfp_rlhf.trainer.evaluation.samples import CANDIDATE, Sample, words

_SURE, _UNLIKELY = math.log(0.7), math.log(0.1)
_BOILERPLATE = 0.8  # The share of a model's replies that a word must be in.
_RELIABLE = 2 / 3


class Likelihood(NamedTuple):
    """A model's log-probability of a good reply, and of each word where it first stands."""

    whole: float
    words: Mapping[str, float]


class Overlap(NamedTuple):
    recall: float  # A reply may rightly say more than the good one, which lowers only the cosine.
    cosine: float  # It may rightly say less, which lowers the recall most.


def lost_words(candidate: Likelihood, rival: Likelihood) -> list[str]:
    """The words that the rival is sure of and the candidate finds unlikely, if it finds the whole reply less likely."""
    if candidate.whole - rival.whole > _UNLIKELY:
        return []
    return [word for word, sure in rival.words.items() if sure >= _SURE and candidate.words.get(word, 0) < _UNLIKELY]


def forgotten_words(samples: Sequence[Sample], rival: str) -> list[list[str]]:
    """For each sample, the lost words that the rival wrote and the candidate did not.

    A word counts only if the rival writes it where the source's good replies have it, and seldom elsewhere.
    """
    written = Counter(word for sample in samples for word in set(words(sample[rival])))
    hits, wanted, given = Counter[object](), Counter[object](), Counter[object]()
    for sample in (sample for sample in samples if "reference" in sample):
        good, theirs = ({(sample["source"], word) for word in words(sample[key])} for key in ("reference", rival))
        hits.update(good & theirs)
        wanted.update(good)
        given.update(theirs)

    def forgotten(sample: Sample) -> list[str]:
        ours, theirs = set(words(sample[CANDIDATE])), set(words(sample[rival]))
        has_lost_all = ours.isdisjoint(words(sample.get("reference", "")))
        return [
            word
            for word in sample["against"][rival].get("lost_words", ())
            if word in theirs and word not in ours
            if has_lost_all or written[word] <= _BOILERPLATE * len(samples)
            if hits[key := (sample["source"], word)] >= _RELIABLE * max(wanted[key], given[key])
        ]

    return list(map(forgotten, samples))


def overlaps(samples: Sequence[Sample], side: str) -> list[Overlap | None]:
    """For each sample, how much more its reply shares with its own good reply than with the average one.

    Words are weighted by their inverse document frequency. A reply that would suit every prompt gets 0.
    """
    goods = [set(words(sample.get("reference", ""))) for sample in samples]
    count, frequency = sum(map(bool, goods)), Counter(word for good in goods for word in good)

    def weight(word: str) -> float:
        return math.log((count + 1) / max(1, frequency[word]))

    def shares(text: set[str]) -> dict[str, Overlap]:
        """What each word of a text adds to the recall of that text, and to a cosine with it."""
        total, norm = sum(map(weight, sorted(text))), math.hypot(*map(weight, sorted(text)))
        return {word: Overlap(weight(word) / total, weight(word) / norm) for word in sorted(text)}

    average: dict[str, Overlap] = defaultdict(lambda: Overlap(0, 0))
    for word, share in (item for good in goods for item in shares(good).items()):
        average[word] = Overlap(*(old + new / count for old, new in zip(average[word], share, strict=True)))

    def overlap(reply: set[str], good: set[str]) -> Overlap:
        own, recall, cosine = shares(good), 0.0, 0.0
        for word, share in shares(reply).items():
            here = own.get(word, Overlap(0, 0))
            recall += here.recall - average[word].recall
            cosine += (here.cosine - average[word].cosine) * share.cosine
        return Overlap(recall, cosine)

    pairs = zip(samples, goods, strict=True)
    return [overlap(set(words(sample[side])), good) if good else None for sample, good in pairs]
