"""Runs a stage somewhere and waits for its artifact. The command line and the components both come through here."""

from typing import NamedTuple

from kfp_rlhf.components.launch import local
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
    say(f"{stage}: writing {uri}")
    local.run(job, request.launch)
    return Launched(Artifact.open(uri), reused=False)


def describe(request: Request) -> str:
    """What `launch` would start."""
    return local.describe(request.settings, request.launch)


__all__ = ["LaunchSettings", "Launched", "Request", "all_settings", "describe", "launch"]
