"""Whether a run would only repeat the last one. It plans each step as the step itself would, and compares outputs.

What is in production plays no part, or each promotion would be a change that causes another run. So each step is
planned with the model that was in production when the last run started.
"""

import contextlib

from kfp_rlhf.components.definitions import REWARD_GATE
from kfp_rlhf.components.launch import Request
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe.wiring import PRODUCTION
from kfp_rlhf.pipelines.run.preflight import Found
from kfp_rlhf.trainer.config import ArtifactType, StageSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.evaluation.gates import reward_gate, reward_metrics
from kfp_rlhf.trainer.evaluation.replay import is_current
from kfp_rlhf.trainer.rewards.function import load_function
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store import Artifact, Location, Registry, Result, Run
from kfp_rlhf.trainer.store.runs import last_finished


def repeated_run(recipe: Recipe, root: Location, found: Found) -> Result | None:
    """The last run that did any work, if every step would give what it gave then."""
    last = last_finished(root)
    while last and (plan := Run.of(root.uri, last.run).plan()) and plan.repeats:
        last = plan.repeats
    if not (last and last.settled and plan and set(plan.steps) == recipe.steps.keys()):
        return None
    jobs = None
    with contextlib.suppress(InputError):  # Something that the last run read is gone.
        jobs = _same_jobs(recipe, root, found, last)
    return last if jobs is not None and _judges_agree(jobs, recipe.requests(root.uri), Registry(root)) else None


def _same_jobs(recipe: Recipe, root: Location, found: Found, last: Result) -> dict[str, Job[StageSettings]] | None:
    """The jobs up to the end or to a gate that refuses, unless one of them or a gate's verdict differs."""
    requests, records, jobs = recipe.requests(root.uri), Run.of(root.uri, last.run).records(), {}
    addresses = found.pins | {name: stage.uri for name, stage in last.stages.items()}
    for name, step in recipe.steps.items():
        if step.component == REWARD_GATE:
            reward = step.inputs["reward_model"]
            reasons = reward_gate(reward_metrics(addresses.get(reward, reward)), recipe.gate_limits())
            if name not in records or reasons != records[name].reasons:
                return None
            if reasons:
                break
        elif name in requests:
            if name not in last.stages or not (earlier := Artifact.at(last.stages[name].uri)):
                return None
            settings = requests[name].settings
            given = _inputs_as_then(settings, earlier, recipe, root)
            settings = settings.model_copy(update={key: addresses.get(uri, uri) for key, uri in given.items()})
            jobs[name] = Job.of(settings, found.finder, under_root=True)
            if jobs[name].output.location.uri != earlier.uri:
                return None
    return jobs


def _inputs_as_then(settings: StageSettings, earlier: Artifact, recipe: Recipe, root: Location) -> dict[str, str]:
    inputs = {name: uri for name, uri in settings if name in settings.inputs() and uri}
    for name in inputs.keys() & earlier.manifest.inputs.keys():
        if inputs[name] == PRODUCTION:
            then = earlier.input(name)
            was_promoted = any(entry.artifact == then.uri for entry in Registry(root).history())
            inputs[name] = then.uri if was_promoted else str(recipe.model)
    # A run gives an evaluation the base model only once another is in production.
    had_base = settings.makes is ArtifactType.EVALUATION and "base" in earlier.manifest.inputs
    return {"base": recipe.model, **inputs} if had_base and recipe.model and recipe.promotes else inputs


def _judges_agree(jobs: dict[str, Job[StageSettings]], requests: dict[str, Request], registry: Registry) -> bool:
    """A judge that is a function must still give its scores, unless a promotion has left it nothing to decide."""
    outputs = {name: job.output.location.uri for name, job in jobs.items()}
    judges = {name: job.function_judge for name, job in jobs.items() if job.function_judge}
    if judges and any(map(registry.cites, outputs.values())):
        return True
    return all(
        # On a cluster, only the job can call the function.
        requests[name].launch.launcher == "local" and is_current(Artifact.open(outputs[name]), load_function(judge))
        for name, judge in judges.items()
    )
