"""The ways in which a reply can be broken, whatever a judge thinks of it."""

import re
from collections.abc import Callable

from kfp_rlhf.trainer.evaluation.samples import Sample, answer_of, words

_PIECE = re.compile(r"\S{1,12}")  # A loop may have no spaces in it.
_REPEATING = 0.3  # Prose and code seldom repeat more of themselves.


def repetition(text: str) -> float:
    """The share of a text's words that lie in a run of three which it has had before."""
    pieces, seen, repeated = _PIECE.findall(text.casefold()), set(), set[int]()
    for start in range(len(pieces) - 2):
        if (run := tuple(pieces[start : start + 3])) in seen:
            repeated.update(range(start, start + 3))
        seen.add(run)
    return len(repeated) / max(1, len(pieces))


def _repeats(sample: Sample, side: str) -> bool:
    """Calls of one tool are much alike, so a call repeats only one that is the same."""
    answer = answer_of(sample, side)
    calls = [repr(call["function"]) for call in answer.tool_calls]
    return repetition(answer.message["content"]) > _REPEATING or len(set(calls)) < (1 - _REPEATING) * len(calls)


# By the name of its rate in the metrics: what such replies are called, and whether a side's reply is one.
FAULTS: dict[str, tuple[str, Callable[[Sample, str], bool]]] = {
    "empty_rate": ("empty replies", lambda sample, side: not words(sample[side])),
    "repeating_rate": ("replies that repeat themselves", _repeats),
    "control_token_rate": (
        "replies with control tokens",
        lambda sample, side: sample["replies"][side]["control_tokens"],
    ),
}
