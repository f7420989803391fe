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
from kfp_rlhf.trainer.rl.function_judge import is_current, load_function
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.output import supersede


class Launched(NamedTuple):
    artifact: Artifact
    reused: bool


def run_stage(stage: str, /, **settings: object) -> Artifact:
    """Run a stage as its command does, with its flags as keywords. It reuses or resumes what `output` holds."""
    if stage not in STAGES:
        raise InputError(f"There is no stage '{stage}'. {suggest(str(stage), STAGES)}")
    values = {name: _as_address(value) for name, value in settings.items()}
    return launch(Request.parse(stage, values, where=stage)).artifact


def launch(request: Request, under_root: bool = False) -> Launched:
    """A stage whose output exists starts nothing, unless its judge is a function that may have changed."""
    job = Job.plan(request.settings, under_root)
    stage, uri = job.settings.stage, job.output.location.uri
    if artifact := job.output.finished():
        judge = job.models.get("judge")
        # A function that is for a cluster is not called here. Its job asks it, and keeps the verdict if it agrees.
        runs_here = request.launch.launcher == "local"
        if not (judge and judge.function) or (runs_here and is_current(artifact, load_function(judge))):
            say(f"{stage}: reusing {uri}")
            return Launched(artifact, reused=True)
        _launcher(request).require_usable(job.settings, request.launch)  # While the output is still whole.
        say(f"{stage}: {judge.uri} may have changed. The earlier evaluation moves to {supersede(artifact).uri}")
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
