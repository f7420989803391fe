"""An evaluation's samples, made from replies that a test writes. No model is run."""

from kfp_rlhf.trainer.config.promotion_gate import PromotionGateSettings
from kfp_rlhf.trainer.evaluation.forgetting import forgotten_words, overlaps
from kfp_rlhf.trainer.evaluation.judging import ScoringJudge, judge_samples
from kfp_rlhf.trainer.evaluation.promotion_gate import verdict
from kfp_rlhf.trainer.store import from_json_lines, to_json_lines

SIDES = ("candidate", "baseline")
MEASURED = {"kl": 3.0, "continues_text": False, "conditions": {}} | {side: {"heldout_loss": 2.0} for side in SIDES}


def fact(number):
    """Ten answers, with no word in common."""
    return " ".join(f"{word}{number % 10}" for word in ("alpha", "beta", "gamma", "delta"))


def polite(number):
    return f"gladly {fact(number)}"


def likes_politeness(number, reply):
    return float("gladly" in reply)


class ByNumber:
    def __init__(self, function):
        self.function = function

    def score(self, prompts, replies):
        numbers = [int(prompt.messages[0]["content"]) for prompt in prompts]
        return [[self.function(number, text) for text in texts] for number, texts in zip(numbers, replies, strict=True)]


def samples(candidate=polite, baseline=fact, judge=likes_politeness, reference=None, count=100, more=lambda _: {}):
    """Each argument is a function of a prompt's number. A reply that ends in `...` was cut.

    The baseline is sure of its words, and the candidate finds any word unlikely that it does not write.
    """
    rows = []
    for number in range(count):
        texts = {"candidate": candidate(number), "baseline": baseline(number)}
        row = {"prompt": [{"role": "user", "content": f"{number}"}], "source": "logs", "question": number}
        row |= {"trained_on": False, **texts, "against": {"baseline": {}}, "replies": {}}
        for side, text in texts.items():
            measures = {"tokens": len(text.split()) + 1, "stopped": not text.endswith("...")}
            row["replies"][side] = measures | {
                "control_tokens": "<" in text,
                "suits_another_prompt": "alpha" not in text,
            }
        if reference:
            row |= {"reference": reference(number), "reference_kind": "instructions"}
            row["replies"]["candidate"]["reference_tokens"] = len(reference(number).split()) + 1
            row["against"]["baseline"]["lost_words"] = reference(number).split()
        rows.append(row | more(number))
    for side in SIDES:
        for row, overlap in zip(rows, overlaps(rows, side), strict=True):
            row["replies"][side] |= overlap._asdict() if overlap else {}
    for row, forgotten in zip(rows, forgotten_words(rows, "baseline"), strict=True):
        row["against"]["baseline"]["forgotten_words"] = forgotten
    judge_samples(ScoringJudge(ByNumber(judge)), rows, "baseline")
    return from_json_lines(to_json_lines(rows))


def gate(rows, measured=None, **limits):
    return verdict(rows, MEASURED | (measured or {}), PromotionGateSettings(**limits))
