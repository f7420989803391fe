"""Runs a stage somewhere and waits for its artifact. The command line and the components both come through here."""

import importlib
from types import ModuleType
from typing import NamedTuple

from kfp_rlhf.components.launch.settings import LaunchSettings, Request, all_settings
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.report import say
from kfp_rlhf.trainer.store.artifact import Artifact


class Launched(NamedTuple):
    artifact: Artifact
    reused: bool


def launch(request: Request, under_root: bool = False) -> Launched:
    """A stage whose output exists starts nothing."""
    job = Job.plan(request.settings, under_root)
    stage, uri = job.settings.stage, job.output.location.uri
    if artifact := job.output.finished():
        say(f"{stage}: reusing {uri}")
        return Launched(artifact, reused=True)
    if "model" in job.models:
        request.require_mesh(stage, job.models["model"].config)
    say(f"{stage}: writing {uri}")
    _launcher(request).run(job, request.launch)
    return Launched(Artifact.open(uri), reused=False)


def describe(request: Request) -> str:
    """What `launch` would start."""
    return str(_launcher(request).describe(request.settings, request.launch))


def _launcher(request: Request) -> ModuleType:
    """Imported on demand, which keeps `rlhf --help` quick."""
    return importlib.import_module(f"{__name__}.{'local' if request.launch.launcher == 'local' else 'cluster'}")


__all__ = ["LaunchSettings", "Launched", "Request", "all_settings", "describe", "launch"]
