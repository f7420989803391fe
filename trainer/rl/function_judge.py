"""A judge that is a user's Python function. Imports no torch.

A function may read anything: a rubric, another module, a variable, a service. No fingerprint can cover that, so its
earlier scores are trusted only once it has given them again.
"""

import math
import numbers
import runpy
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, pstdev

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line, suggest
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store.artifact import SAMPLES, Artifact

Score = Callable[[Conversation, str], float]

_ASKED_TWICE = 20  # Of the scores that have moved, to tell a changed judge from a random one.
_CHANCE = 3.5  # Standard errors.
_MISTAKES = (SyntaxError, ImportError, FileNotFoundError, NameError)


def load_function(source: ModelSource) -> Score:
    """`function(prompt, reply) -> float`, where `prompt` is a list of messages and `reply` is text."""
    try:
        defined = runpy.run_path(str(source.fetch()), run_name="rlhf_judge")
    except Exception as error:
        kind = InputError if isinstance(error, _MISTAKES) else RlhfError  # It may fetch its rubric from a service.
        raise kind(f"Cannot load the judge {source.uri}: {type(error).__name__}: {first_line(error)}.") from None
    functions = {name: value for name, value in defined.items() if callable(value)}
    if (name := str(source.function)) not in functions:
        raise InputError(f"The judge {source.uri} names no function of its file. {suggest(name, functions)}")

    def score(prompt: Conversation, reply: str) -> float:
        try:
            value = functions[name]([turn.copy() for turn in prompt], reply)
        except Exception as error:
            # It may call a service, so trying again can help.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RlhfError(f"The judge {source.uri} failed on the reply {reply[:80]!r}: {cause}.") from error
        if not isinstance(value, numbers.Real):
            raise InputError(f"The judge {source.uri} returned a {type(value).__name__}. It must return a number.")
        return float(value)

    return score


def is_current(evaluation: Artifact, score: Score) -> bool:
    """Whether the judge still gives the stored scores.

    One that draws at random never does, and new draws would in time pass the gate by luck. It counts as changed only
    if the mean of a side's scores has moved by more than chance.
    """
    stored = [
        (side, row["prompt"], row[side], row[f"{side}_score"])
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
