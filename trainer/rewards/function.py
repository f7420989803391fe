"""A user's Python function as a reward. Imports no torch."""

import copy
import inspect
import numbers
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kfp_rlhf.trainer.data import PromptRow
from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line, suggest
from kfp_rlhf.trainer.models.source import ModelSource

if TYPE_CHECKING:
    from kfp_rlhf.trainer.parallel import World

Score = Callable[[PromptRow, str], float]

_MISTAKES = (SyntaxError, ImportError, FileNotFoundError, NameError)


@dataclass(frozen=True)
class FunctionReward:
    function: Score
    world: "World"

    def score(self, prompts: Sequence[PromptRow], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        """Each rank scores a share of the prompts, and all ranks get all scores."""
        mine = self.world.share([1] * len(prompts))
        return self.world.collect({row: [self.function(prompts[row], text) for text in replies[row]] for row in mine})


def load_function(source: ModelSource) -> Score:
    """Loads `function(prompt, reply, COLUMN, ...) -> float`. `prompt` is a list of messages, and `reply` an Answer."""
    try:
        defined = runpy.run_path(str(source.fetch()), run_name="rlhf_judge")
    except Exception as error:
        kind = InputError if isinstance(error, _MISTAKES) else RlhfError  # It may fetch its rubric from a service.
        raise kind(f"Cannot load the judge {source.uri}: {type(error).__name__}: {first_line(error)}.") from None
    functions = {name: value for name, value in defined.items() if callable(value)}
    if (name := str(source.function)) not in functions:
        raise InputError(f"The judge {source.uri} names no function of its file. {suggest(name, functions)}")
    parameters = list(inspect.signature(functions[name]).parameters.values())

    def score(prompt: PromptRow, reply: str) -> float:
        wanted = _columns_for(parameters, prompt.columns, source.uri)
        messages, reply, columns = copy.deepcopy((prompt.messages, Answer.of(reply), wanted))
        try:
            value = functions[name](messages, reply, **columns)
        except Exception as error:
            # It may call a service, so trying again can help.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RlhfError(f"The judge {source.uri} failed on the reply {reply[:80]!r}: {cause}.") from error
        if not isinstance(value, numbers.Real):
            raise InputError(f"The judge {source.uri} returned a {type(value).__name__}. It must return a number.")
        return float(value)

    return score


def _columns_for(parameters: list[inspect.Parameter], columns: Fields, judge: str) -> Fields:
    """Returns the columns that the function names after the prompt and the reply. `**columns` takes the rest too."""
    named = [each for each in parameters[2:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    if missing := [each.name for each in named if each.default is each.empty and each.name not in columns]:
        raise InputError(
            f"The judge {judge} takes the column '{missing[0]}', and a prompt has none. Its other columns are: "
            f"{', '.join(columns) or 'none'}. If only some rows have it, give the parameter a default. If it was read "
            "as a reply, give its file as --prompts too. Data that an earlier version prepared has no other columns: "
            "delete that artifact, or choose a new output or root, and prepare it again."
        )
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    wanted = columns.keys() - {each.name for each in parameters[:2]} if takes_all else {each.name for each in named}
    return {name: value for name, value in columns.items() if name in wanted}
