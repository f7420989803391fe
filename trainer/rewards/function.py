"""A user's Python function as a reward. Imports no torch."""

import functools
import inspect
import numbers
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kfp_rlhf.trainer.config.judges import FUNCTION_TIMEOUT
from kfp_rlhf.trainer.data import PromptRow
from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line, suggest
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.rewards.process import UserProcess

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


def load_function(source: ModelSource, seconds: float = FUNCTION_TIMEOUT) -> Score:
    """Loads `function(prompt, reply, COLUMN, ...) -> float`. `prompt` is a list of messages, and `reply` an Answer."""
    load = functools.partial(_Scorer, source.fetch(), str(source.function), source.uri)
    process = UserProcess(f"The judge {source.uri}", load, seconds)
    return lambda prompt, reply: float(process.call("score", prompt, reply, doing=f"on the reply {reply[:80]!r}"))


def find_function(file: Path, name: str, title: str) -> Callable[..., Any]:
    """Runs a user's file in this process."""
    try:
        defined = runpy.run_path(str(file), run_name="rlhf_judge")
    except Exception as error:
        kind = InputError if isinstance(error, _MISTAKES) else RlhfError  # It may fetch its rubric from a service.
        raise kind(f"Cannot load the {title}: {type(error).__name__}: {first_line(error)}.") from None
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in defined.items() if callable(value)}
    if name not in functions:
        raise InputError(f"The {title} names no function of its file. {suggest(name, functions)}")
    return functions[name]


class _Scorer:
    def __init__(self, file: Path, name: str, uri: str) -> None:
        self.uri, self.function = uri, find_function(file, name, f"judge {uri}")
        self.parameters = list(inspect.signature(self.function).parameters.values())

    def score(self, prompt: PromptRow, reply: str) -> float:
        columns = _columns_for(self.parameters, prompt.columns, self.uri)
        try:
            value = self.function(prompt.messages, Answer.of(reply), **columns)
        except Exception as error:
            # It may call a service, so trying again can help.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RlhfError(f"The judge {self.uri} failed on the reply {reply[:80]!r}: {cause}.") from error
        if not isinstance(value, numbers.Real):
            raise InputError(f"The judge {self.uri} returned a {type(value).__name__}. It must return a number.")
        return float(value)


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
