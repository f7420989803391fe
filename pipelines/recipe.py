"""A recipe: which stages run, what each reads, and with which settings."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field

from kfp_rlhf.components.launch import Request
from kfp_rlhf.pipelines.recipe_file import BASE, read_recipe
from kfp_rlhf.trainer.config import KINDS, STAGES, Settings, Use
from kfp_rlhf.trainer.config.base import Uri
from kfp_rlhf.trainer.errors import InputError

_POLICIES = ("sft", "ppo", "moe")


class _Head(Settings):
    name: str = Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$")
    model: Uri | None = None


@dataclass(frozen=True)
class Step:
    inputs: dict[str, str]  # Its models and its data: each BASE, the name of another stage, or a URI.
    settings: dict[str, Any]  # The rest of its section.


@dataclass(frozen=True)
class Recipe:
    name: str
    model: str | None
    data: dict[str, list[str]]  # The sources of each kind.
    steps: dict[str, Step]  # Each after the ones that it reads.

    @classmethod
    def load(cls, name_or_path: str, overrides: Sequence[str] = ()) -> Self:
        """Read a file or a built-in recipe, apply `KEY=VALUE` overrides, and check every setting."""
        where = f"Recipe {name_or_path}"
        values = read_recipe(name_or_path, overrides)
        head = _Head.parse({key: values[key] for key in _Head.model_fields if key in values}, where)
        sections = {stage: values[stage] for stage in STAGES if stage in values}
        if "data" in values:
            if not any(values["data"].values()):
                raise InputError(f"{where} needs data. Say where it is, as in: --set data.preferences=FILE")
            sections = {"prepare": {}} | sections
            sections["prepare"] = sections["prepare"] | values["data"]
        if not sections:
            raise InputError(f"{where} has nothing to run. Give it `data`, and a section for each stage that you want.")

        available = {*sections, BASE} if head.model else {*sections}
        defaults = _default_inputs(sections, available)
        steps = {stage: _step(stage, defaults[stage] | sections[stage], available, where) for stage in sections}
        data = {kind: steps["prepare"].settings.pop(kind, []) for kind in KINDS} if "prepare" in steps else {}
        return cls(head.name, head.model, data, {stage: steps[stage] for stage in _in_order(steps, where)})

    def result(self) -> str | None:
        """The stage whose model the run is for: the one that is evaluated, or else the last policy."""
        policies = [stage for stage in self.steps if stage in _POLICIES]
        evaluated = self.steps["evaluate"].inputs["model"] if "evaluate" in self.steps else None
        return evaluated if evaluated in policies else next(reversed(policies), None)

    def values(self, stage: str, outputs: Mapping[str, str]) -> dict[str, Any]:
        """All of a stage's settings but `output`, given the URIs of the stages before it."""
        step, known = self.steps[stage], {BASE: self.model, **outputs}
        sources = self.data if stage == "prepare" else {}
        return step.settings | sources | {name: known.get(value, value) for name, value in step.inputs.items()}


def _default_inputs(sections: Mapping[str, Mapping[str, Any]], available: set[str]) -> dict[str, dict[str, str]]:
    """Each stage starts from the latest policy before it. MoE comes last, unless PPO starts from it."""

    def first(**candidates: Sequence[str]) -> dict[str, str]:
        found = {name: [each for each in options if each in available] for name, options in candidates.items()}
        return {name: options[0] for name, options in found.items() if options}

    moe_first = sections.get("ppo", {}).get("model") == "moe"
    start, data = ("sft", BASE), ("prepare",)
    return {
        "prepare": {},
        "sft": first(model=[BASE], data=data),
        "reward": first(model=start, data=data),
        "ppo": first(model=start, reward_model=["reward"], data=data),
        "moe": first(model=start if moe_first else ("ppo", *start), data=data),
        "evaluate": first(
            model=["ppo"] if moe_first else _POLICIES[::-1], baseline=[BASE], judge=["reward"], data=data
        ),
    }


def _step(stage: str, section: Mapping[str, Any], available: set[str], where: str) -> Step:
    where = f"{where}, {stage}"
    if "output" in section:
        raise InputError(f"{where}: a recipe does not set `output`. Every stage writes under the run's root.")
    request = Request.parse(stage, {**section, "output": "unknown"}, where)
    settings = request.settings.model_dump(exclude_unset=True, exclude={"output"})
    names = STAGES[stage].marked(Use.MODEL, Use.DATA)
    inputs = {name: value for name in names if (value := settings.pop(name, None))}
    for name, value in inputs.items():
        if value in (BASE, *STAGES) and value not in available:
            raise InputError(f"{where}: {name} is '{value}', which the recipe does not have.")
        if value in available and (value == "prepare") != (name == "data"):
            raise InputError(f"{where}: {name} cannot be '{value}'. Only `prepare` gives data, and it gives no model.")
    return Step(inputs, settings | request.launch.model_dump(exclude_unset=True))


def _in_order(steps: Mapping[str, Step], where: str) -> list[str]:
    """The usual order of the stages, except that each comes after those that it reads."""
    reads = {stage: {value for value in step.inputs.values() if value in steps} for stage, step in steps.items()}
    try:
        graphlib.TopologicalSorter(reads).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"{where}: its stages wait for each other: {' -> '.join(error.args[1])}.") from None
    order: list[str] = []
    while len(order) < len(steps):
        order.append(next(stage for stage in steps if stage not in order and reads[stage] <= set(order)))
    return order
