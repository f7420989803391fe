"""Runs a stage somewhere and waits for its artifact. The command line and the components both come through here."""

import importlib
import os
from types import ModuleType
from typing import NamedTuple

from kfp_rlhf.components.launch.settings import LaunchSettings, Request, all_settings
from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.errors import InputError, suggest
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.rl.function_judge import is_current
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.output import remove_output


class Launched(NamedTuple):
    artifact: Artifact
    reused: bool


def run_stage(stage: str, /, **settings: object) -> Artifact:
    """Run a stage as its command does, with its flags as keywords. It reuses or resumes what `output` holds."""
    if stage not in STAGES:
        raise InputError(f"There is no stage '{stage}'. {suggest(str(stage), STAGES)}")
    values = {name: _as_address(value) for name, value in settings.items()}
    return launch(Request.parse(stage, values, where=stage)).artifact


def launch(request: Request, under_root: bool = False, is_evidence: bool = False) -> Launched:
    """A stage whose output exists starts nothing. `is_evidence` says that a promotion rests on it, so it must stay."""
    job = Job.plan(request.settings, under_root)
    stage, uri = job.settings.stage, job.output.location.uri
    if artifact := job.output.finished():
        judge = job.models.get("judge")
        if is_evidence or not judge or is_current(artifact, judge, runs_here=request.launch.launcher == "local"):
            say(f"{stage}: reusing {uri}")
            return Launched(artifact, reused=True)
        say(f"{stage}: judging again, since {judge.uri} may no longer give the scores in {uri}")
        remove_output(artifact.location)
    if "model" in job.models:
        request.require_mesh(stage, job.models["model"].config)
    say(f"{stage}: writing {uri}")
    _launcher(request).run(job, request.launch)
    return Launched(Artifact.open(uri), reused=False)


def describe(request: Request) -> str:
    """What `launch` would start."""
    return str(_launcher(request).describe(request.settings, request.launch))


def _as_address(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_as_address, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.uri if isinstance(value, Artifact) else value


def _launcher(request: Request) -> ModuleType:
    """Imported on demand, which keeps `rlhf --help` quick."""
    return importlib.import_module(f"{__name__}.{'local' if request.launch.launcher == 'local' else 'cluster'}")


__all__ = ["LaunchSettings", "Launched", "Request", "all_settings", "describe", "launch", "run_stage"]
