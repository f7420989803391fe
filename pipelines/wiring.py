"""Which step reads which. An input is a URI, the name of another step, or one of the two words below."""

import graphlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.errors import InputError

BASE = "model"  # The recipe's own `model`.
PRODUCTION = "production"  # The model in production when the run starts, or the base model while there is none.
POLICIES = ("sft", "ppo", "moe")

Inputs = dict[str, str]


@dataclass(frozen=True)
class Step:
    kind: str  # A stage, `reward_gate` or `promote`.
    inputs: Inputs


def connect(given: Mapping[str, Inputs], has_base: bool, left_out: Collection[str], where: str) -> dict[str, Step]:
    """The steps of a recipe in their order, from the inputs that its stages' sections give."""
    if not given:
        raise InputError(f"{where} has nothing to run. Give it `data`, and a section for each stage that you want.")
    available = {*given, *((BASE, PRODUCTION) if has_base else ())}
    defaults = _default_inputs(given, available)
    stages = {stage: Step(stage, defaults[stage] | inputs) for stage, inputs in given.items()}
    for stage, step in stages.items():
        _check(step.inputs, available, f"{where}, {stage}")

    steps: dict[str, Step] = {}
    gated = None if "reward_gate" in left_out else _gated(stages)
    for stage in _in_order(stages, where):
        steps[stage] = stages[stage]
        # The gate comes as early as it can.
        if gated and "reward_gate" not in steps and (gated in steps or gated not in stages):
            steps["reward_gate"] = Step("reward_gate", {"reward_model": gated})
    if "evaluate" in steps:
        evaluations = {"evaluation": "evaluate"}
        # MoE may undo what PPO gained, or PPO what MoE did, so each is a candidate.
        if {"ppo", "moe"} <= stages.keys() and "model" not in given["evaluate"]:
            [other] = {"ppo", "moe"} - {stages["evaluate"].inputs["model"]}
            steps[f"evaluate_{other}"] = Step("evaluate", stages["evaluate"].inputs | {"model": other})
            evaluations["other_evaluation"] = f"evaluate_{other}"
        if "promote" not in left_out:
            if stages["evaluate"].inputs.get("baseline", PRODUCTION) != PRODUCTION:
                raise InputError(
                    f"{where}: only a model that has beaten the one in production can replace it. Leave "
                    "evaluate.baseline unset, or set `promote: false`."
                )
            steps["promote"] = Step("promote", evaluations)
    return steps


def _default_inputs(given: Mapping[str, Inputs], available: set[str]) -> dict[str, Inputs]:
    """Each stage starts from the latest policy before it. MoE comes last, unless PPO starts from it."""

    def first(**candidates: Sequence[str]) -> Inputs:
        found = {name: [each for each in options if each in available] for name, options in candidates.items()}
        return {name: options[0] for name, options in found.items() if options}

    moe_first = given.get("ppo", {}).get("model") == "moe"
    start, data = ("sft", BASE), ("prepare",)
    last = ["ppo"] if moe_first else POLICIES[::-1]
    defaults = {
        "prepare": {},
        "sft": first(model=[BASE], data=data),
        "reward": first(model=start, data=data),
        "ppo": first(model=start, reward_model=["reward"], data=data),
        "moe": first(model=start if moe_first else ("ppo", *start), data=data),
        "evaluate": first(model=last, baseline=[PRODUCTION], judge=["reward"], data=data),
    }
    if "reward_model" in given.get("ppo", {}):
        defaults["evaluate"].setdefault("judge", given["ppo"]["reward_model"])
    return defaults


def _check(inputs: Inputs, available: set[str], where: str) -> None:
    for name, value in inputs.items():
        if value in (BASE, PRODUCTION, *STAGES) and value not in available:
            lacking = "`model`" if value == PRODUCTION else f"`{value}`"
            raise InputError(f"{where}: {name} is '{value}', and the recipe has no {lacking}.")
        if value in available and (value == "evaluate" or (value == "prepare") != (name == "data")):
            raise InputError(
                f"{where}: {name} cannot be '{value}', which gives no {'data' if name == 'data' else 'model'}."
            )


def _gated(stages: Mapping[str, Step]) -> str | None:
    """The reward model that PPO will optimise, or else a new one that will judge."""
    if "ppo" in stages:
        return stages["ppo"].inputs.get("reward_model")
    return "reward" if any("reward" in step.inputs.values() for step in stages.values()) else None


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
