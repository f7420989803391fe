"""A run's first step: freeze the data, see whether anything has changed, and settle every later step's settings."""

import collections
import json
import os
import re
from typing import Any

from kfp_rlhf.components.launch.settings import POD_NAME_VARIABLE
from kfp_rlhf.components.step import NO, YES, as_typed, parse_json, recorded
from kfp_rlhf.pipelines import lost_steps
from kfp_rlhf.pipelines.preflight import Found, preflight
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.step_pods import StepPods
from kfp_rlhf.trainer.config import STAGES, RewardGateSettings
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.data.snapshot import freeze
from kfp_rlhf.trainer.rl.function_judge import is_current, load_function
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import Location, locate
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import SNAPSHOTS, Plan, Result, Run, keep_pins, last_finished

SECTIONS = (*STAGES, "reward_gate")


def start_step(parameters: dict[str, Any]) -> tuple[str, ...]:
    if lost_steps.is_under_kfp():
        lost_steps.have_kfp_retry()
    given = {name: as_typed(value) for name, value in parameters.items()}
    with recorded():
        root, run = locate(given["root"]), Run.of(given["root"], given["run_id"])
    with recorded(run.location.uri, "start") as note:
        recipe = _with_parameters(given)
        if POD_NAME_VARIABLE in os.environ:
            StepPods.of(recipe, root.uri).require_mounted()
        found = preflight(recipe, root.uri)
        repeats = _repeated(root, recipe, found)
        # Only now is production looked up, or each promotion would be a change that causes another run.
        production = None if repeats else Registry(root).production
        reads = [*found.reads, *([production.artifact] if production else [])]
        least = _min_heldout(recipe, root)
        plan = Plan(
            recipe=recipe.name,
            steps=list(recipe.steps),
            key=found.key,
            reads=reads,
            pins=found.pins,
            min_heldout=least,
            repeats=repeats,
        )
        run.begin(plan)
        keep_pins(root, plan)

        settings = {kind: recipe.section(kind) for kind in recipe.settings}
        if production and recipe.model and "promote" in recipe.steps:  # Production may be worse than a new base.
            settings["evaluate"]["base"] = plan.pins.get(recipe.model, recipe.model)
        if repeats:
            say(f"The data, the recipe and the stages are those of run {repeats.run}. There is nothing to do.")
        elif found.sources:
            copies = root / SNAPSHOTS
            settings["prepare"] |= {
                name: freeze(each, copies, run.location, name) for name, each in found.sources.items()
            }
        note(done=True)
        outputs = {
            "Output": NO if repeats else YES,
            "production": production.artifact if production else recipe.model or "",
            "run": run.location.uri,
            **{kind: to_safe_json(settings.get(kind, {})) for kind in SECTIONS},
        }
        return collections.namedtuple("Outputs", outputs)(**outputs)


def to_safe_json(value: object) -> str:
    """JSON whose strings hold nothing that KFP, Argo or Kubernetes would take for a placeholder."""

    def defuse(string: re.Match[str]) -> str:
        return re.sub(r"[${\[]", lambda character: f"\\u{ord(character[0]):04x}", string[0])

    return re.sub(r'"(?:[^"\\]|\\.)*"', defuse, json.dumps(value))


def _with_parameters(given: dict[str, Any]) -> Recipe:
    recipe = Recipe.from_dict(parse_json(given["recipe"], "The recipe's values"))
    placement = {"image": given["trainer_image"], "nodes": given["nodes"], "gpus": given["gpus"]}
    return recipe.overridden(
        {kind: parse_json(given[f"{kind}_settings"], f"The {kind}_settings") for kind in SECTIONS},
        model=given["model"] or recipe.model,
        data={kind: given[kind] for kind in recipe.data},
        cluster=recipe.cluster | placement,
    )


def _min_heldout(recipe: Recipe, root: Location) -> dict[str, int]:
    """What the gates will ask of this run's `prepare`. An evaluation that promotes nothing is of use on any number."""
    steps, least = recipe.steps, {}
    gated = steps.get(steps["reward_gate"].inputs["reward_model"]) if "reward_gate" in steps else None
    if gated and gated.inputs.get("data") == "prepare":
        least["preferences"] = RewardGateSettings.parse(recipe.settings["reward_gate"], "reward_gate").min_pairs
    if "promote" in steps and steps["evaluate"].inputs.get("data") == "prepare":
        least["prompts"] = recipe.requests(root.uri)["evaluate"].settings.model_dump()["min_prompts"]
    return least


def _repeated(root: Location, recipe: Recipe, found: Found) -> Result | None:
    last = last_finished(root)
    if last is None or last.key != found.key or not all(Artifact.at(stage.uri) for stage in last.stages.values()):
        return None
    evaluations = [stage.uri for step, stage in last.stages.items() if recipe.steps[step].kind == "evaluate"]
    judge = found.models.get(recipe.steps["evaluate"].inputs["judge"]) if evaluations else None
    # After a promotion there is nothing left for a judge to decide.
    if judge is None or not judge.function or any(map(Registry(root).cites, evaluations)):
        return last
    if recipe.requests(root.uri)["evaluate"].launch.launcher != "local":  # Only its job can ask the function.
        return None
    score = load_function(judge)
    return last if all(is_current(Artifact.open(uri), score) for uri in evaluations) else None
