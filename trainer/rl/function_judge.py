"""A judge that is a user's Python function. Imports no torch.

A function may read anything: a rubric, another module, a variable, a service. No fingerprint can cover that, so its
earlier scores are trusted only once it has given them again.
"""

import numbers
import runpy
from collections.abc import Callable

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line, suggest
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store.artifact import SAMPLES, Artifact
from kfp_rlhf.trainer.store.jsonfiles import to_json

Score = Callable[[Conversation, str], float]


def load_function(source: ModelSource) -> Score:
    """`function(prompt, reply) -> float`, where `prompt` is a list of messages and `reply` is text."""
    try:
        defined = runpy.run_path(str(source.fetch()), run_name="rlhf_judge")
    except Exception as error:
        raise InputError(f"Cannot load the judge {source.uri}: {type(error).__name__}: {first_line(error)}.") from None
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


def is_current(evaluation: Artifact, judge: ModelSource, runs_here: bool) -> bool:
    """Whether the judge still gives every stored score. A function that runs on a cluster is not called here."""
    if not judge.function:
        return True
    if not runs_here:
        return False
    score = load_function(judge)
    return all(
        to_json(score(row["prompt"], row[side])) == to_json(row[f"{side}_score"])
        for row in evaluation.rows(SAMPLES)
        for side in row
        if f"{side}_score" in row
    )
