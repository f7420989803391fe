"""Whether a candidate holds its ground against a rival, on all the prompts or on a slice of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from kfp_rlhf.trainer.config import INSTRUCTIONS
from kfp_rlhf.trainer.config.promotion_gate import PromotionGateSettings
from kfp_rlhf.trainer.data.answers import ROOM_TO_THINK
from kfp_rlhf.trainer.evaluation.checks import NOT_CHECKED, Check
from kfp_rlhf.trainer.evaluation.degeneration import FAULTS
from kfp_rlhf.trainer.evaluation.samples import BASE, CANDIDATE, Sample, answer_of, by_question, is_cut_thought
from kfp_rlhf.trainer.evaluation.statistics import Outcomes, critical_value, mean, sign, variance

FINISHED = 0.5  # Below this stop rate, most of what was measured is the start of a reply.
# What `auto` allows, if chance does not explain more.
_RISE, _FORGOTTEN, _OVERLAP_DROP, _SAMENESS_RISE, _SAMENESS_OF_FEW_ANSWERS = 0.02, 0.03, 0.05, 0.2, 0.6
_LARGE = 2  # Times the median size of a win or a loss.
_SHORT_REPLY = 16  # Tokens. With no good replies to go by, growth up to twice this is no sign of padding.
_LEAST_OVERLAP = 0.05  # A drop is taken as a share of the rival's overlap, or of this if that is less.
_NO_REFERENCES = "The held-out data has no good replies."
_UNFINISHED = "Most replies of both models were cut. Raise max_new_tokens."


def _miscalls(sample: Sample, side: str) -> bool:
    if "reference" not in sample:
        return False
    return bool(answer_of(sample, side).tool_calls) != bool(answer_of(sample, "reference").tool_calls)


@dataclass(frozen=True)
class HarmChecks:
    samples: Sequence[Sample]
    rival: str
    limits: PromotionGateSettings
    everything: Sequence[Sample]  # The samples that these are a part of.
    slices: int = 0  # How many are tested, if these samples are one.

    def of_all(self) -> list[Check]:
        return [*self._cut_thoughts(), self._length_growth(), *self._of_any(), self._sameness()]

    def of_a_slice(self) -> list[Check]:
        """A slice may be small, so it refuses only for what chance does not explain."""
        margins = by_question(self.samples, self._margin)
        if not margins:
            return list(self._of_any())
        signs = by_question(self.samples, lambda sample: (margin := self._margin(sample)) and sign(margin))
        _, high = Outcomes.of(signs).interval(self.slices) or (0, None)
        # A few prompts may agree by luck, so their variance is taken to be at least that of all.
        chance = self._chance(max(variance(margins), variance(by_question(self.everything, self._margin))), margins)
        least = None if self.limits.min_score_gain is None else min(0.0, self.limits.min_score_gain) - chance
        return [
            Check.of(self._named("The upper end of the win rate"), high, "at least", 0.5),
            Check.of(
                self._named("The gain in the judge's mean score"), fmean(margins), "at least", least, "min_score_gain"
            ),
            *self._of_any(),
        ]

    def _of_any(self) -> Iterator[Check]:
        yield self._large_losses()
        yield self._stop_rate_drop()
        for replies, has_it in FAULTS.values():
            yield self._rise(f"The rise in {replies}", has_it, "max_degeneration_rise", _RISE)
        if any(answer_of(sample, "reference").tool_calls for sample in self.samples if "reference" in sample):
            yield self._rise("The rise in missing or needless tool calls", _miscalls, "max_degeneration_rise", _RISE)
        yield self._forgotten()
        yield self._overlap_drop()

    def _cut_thoughts(self) -> Iterator[Check]:
        """Where the rival never came to its answer, no check can see what the candidate has lost."""
        if share := fmean(is_cut_thought(sample, self.rival) for sample in self.samples):
            name = f"The share of the {self.rival}'s replies that were cut within their reasoning"
            yield Check.of(name, share, "at most", self.limits.max_cut_thoughts, "max_cut_thoughts", ROOM_TO_THINK)

    def _large_losses(self) -> Check:
        """Many small wins can outweigh a few ruined replies in the mean. Chance gives large wins as well."""
        name, setting = self._named("The excess of large losses over large wins"), "max_large_losses"
        sizes = [abs(margin) for margin in by_question(self.everything, self._margin) if margin]
        large = _LARGE * median(sizes or [0])
        excess = [-sign(margin) * (abs(margin) > large) for margin in by_question(self.samples, self._margin)]
        if not excess:
            return self._not_made(name, setting, "The judge saw none of these prompts.")
        limit = self._allowed(setting, _RISE, self._chance(variance(excess, around=0), excess))
        return Check.of(name, fmean(excess), "at most", limit, setting)

    def _stop_rate_drop(self) -> Check:
        name, setting = "The drop in stop rate", "max_stop_rate_drop"
        check = self._rise(name, lambda sample, side: not sample["replies"][side]["stopped"], setting, _RISE)
        return self._unless_both_are_cut(check)

    def _length_growth(self) -> Check:
        ours, theirs = (self._mean(self.samples, side, "tokens") for side in (CANDIDATE, self.rival))
        if (limit := self.limits.max_length_growth) == "auto":
            # Chosen replies are the second choice, since voters like length and training has optimised their votes.
            known = [sample for sample in self.samples if "reference_tokens" in sample["replies"][CANDIDATE]]
            known = [sample for sample in known if sample["reference_kind"] == INSTRUCTIONS] or known
            usual = _SHORT_REPLY / theirs
            if known:
                usual = self._mean(known, CANDIDATE, "reference_tokens") / self._mean(known, self.rival, "tokens")
            limit = 2 * max(1.0, usual) - 1
        name = self._named("The growth in reply length")
        return self._unless_both_are_cut(Check.of(name, ours / theirs - 1, "at most", limit, "max_length_growth"))

    def _sameness(self) -> Check:
        """A model that gives more of the good replies may rightly have few answers, as a classifier has."""
        gains = self._overlap_gains("recall")
        has_learned = bool(gains) and fmean(gains) > max(_LEAST_OVERLAP, self._chance(variance(gains), gains))
        return self._rise(
            "The rise in replies that suit another prompt too",
            lambda sample, side: sample["replies"][side]["suits_another_prompt"],
            "max_sameness_rise",
            _SAMENESS_OF_FEW_ANSWERS if has_learned else _SAMENESS_RISE,
        )

    def _forgotten(self) -> Check:
        name, setting = self._named("The share of good replies that it has forgotten"), "max_forgotten"
        known = [sample for sample in self.samples if "lost_words" in sample["against"][self.rival]]
        if not (lost := by_question(known, lambda sample: bool(sample["against"][self.rival]["forgotten_words"]))):
            return self._not_made(name, setting, _NO_REFERENCES)
        one = 1 / len(lost) if len(lost) > 1 else 0.0
        return Check.of(name, fmean(lost), "at most", self._allowed(setting, _FORGOTTEN, one), setting)

    def _overlap_drop(self) -> Check:
        name, setting = self._named("The drop in overlap with the good replies"), "max_overlap_drop"
        checks = []
        for measure in ("recall", "cosine"):
            if not (gains := self._overlap_gains(measure)):
                return self._not_made(name, setting, _NO_REFERENCES)
            scale = max(_LEAST_OVERLAP, fmean(self._overlaps(self.rival, measure)))
            limit = self._allowed(setting, _OVERLAP_DROP, self._chance(variance(gains), gains) / scale)
            checks.append(Check.of(name, -fmean(gains) / scale, "at most", limit, setting))
        return min(checks, key=lambda check: (check.value or 0) - (check.limit or 0))

    def _rise(self, name: str, has_it: Callable[[Sample, str], bool], setting: str, auto: float) -> Check:
        rises = by_question(self.samples, lambda sample: has_it(sample, CANDIDATE) - has_it(sample, self.rival))
        limit = self._allowed(setting, auto, self._chance(variance(rises, around=0), rises))
        return Check.of(self._named(name), fmean(rises), "at most", limit, setting)

    def _allowed(self, setting: str, auto: float, chance: float) -> float | None:
        limit: float | str | None = getattr(self.limits, setting)
        if isinstance(limit, str):
            return max(auto, chance)
        return max(limit, chance) if self.slices and limit is not None else limit

    def _chance(self, spread: float, values: Sequence[float]) -> float:
        """How far from 0 chance can put the mean of these values, given their variance."""
        return critical_value(self.slices or 1) * math.sqrt(spread / len(values))

    def _not_made(self, name: str, setting: str, why: str) -> Check:
        """A limit that the user gave cannot be kept without a value."""
        limit = getattr(self.limits, setting)
        if limit == "auto" or (limit is not None and self.slices):
            return Check(name, NOT_CHECKED, setting=setting, note=why)
        return Check.of(name, None, "at most", limit, setting)

    def _unless_both_are_cut(self, check: Check) -> Check:
        most = max(self._mean(self.samples, side, "stopped") for side in (CANDIDATE, self.rival))
        is_blind = most < FINISHED and check.verdict == "passed"
        return Check(check.name, NOT_CHECKED, setting=check.setting, note=_UNFINISHED) if is_blind else check

    def _margin(self, sample: Sample) -> float | None:
        margin: float | None = sample["against"][self.rival].get("margin")
        return margin

    def _overlaps(self, side: str, measure: str) -> list[float]:
        return by_question(self.samples, lambda sample: sample["replies"][side].get(measure))

    def _overlap_gains(self, measure: str) -> list[float]:
        pairs = zip(self._overlaps(CANDIDATE, measure), self._overlaps(self.rival, measure), strict=True)
        return [ours - theirs for ours, theirs in pairs]

    def _named(self, name: str) -> str:
        return f"{name} against the base model" if self.rival == BASE else name

    @staticmethod
    def _mean(samples: Sequence[Sample], side: str, key: str) -> float:
        return mean([sample["replies"][side][key] for sample in samples]) or 0.0
