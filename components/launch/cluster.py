"""Runs a stage as a job on Kubernetes: follows it, restarts it, and leaves nothing running."""

import contextlib
import json
import signal
import sys
from math import ceil

import yaml

from kfp_rlhf.components.launch import discovery, manifest
from kfp_rlhf.components.launch.api import Api
from kfp_rlhf.components.launch.follow import End, Follower
from kfp_rlhf.components.launch.jobs import Jobs
from kfp_rlhf.components.launch.network_policy import policy_for
from kfp_rlhf.components.launch.owner import Owner
from kfp_rlhf.components.launch.reach import for_pods, require_reachable
from kfp_rlhf.components.launch.settings import AUTO, CACHE_VARIABLE, LaunchSettings, Request
from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.runtime.signals import on_sigterm
from kfp_rlhf.trainer.store.output import Output


def require_usable(settings: StageSettings, launch: LaunchSettings) -> None:
    require_reachable(request := for_pods(Request(settings, launch)))
    discovery.with_launcher(Api(launch.namespace), request)


def describe(settings: StageSettings, launch: LaunchSettings) -> str:
    request = for_pods(Request(settings, launch))
    try:
        require_reachable(request)
    except InputError as error:
        log.info(f"Warning: {error}")
    schema = None
    if launch.launcher == AUTO:
        request = discovery.with_launcher(api := Api(launch.namespace), request)
        schema = discovery.schema_of(api, manifest.KINDS[request.launch.launcher])
    built = manifest.build(request, schema=schema)
    objects = [each for each in (policy_for(request, built), built.runtime, built.job) if each]
    unshared = json.loads(json.dumps(objects))  # YAML would write a shared part as an alias.
    return yaml.safe_dump_all(unshared, sort_keys=False, allow_unicode=True, width=sys.maxsize).rstrip("\n")


def run(job: Job[StageSettings], launch: LaunchSettings, isolated: bool = True) -> None:
    """A job on a cluster is always isolated from this process."""
    request = for_pods(Request(job.settings, _with_room_for(job, launch)))
    require_reachable(request)
    api = Api(launch.namespace)
    jobs = Jobs(api, Owner.find(api), discovery.with_launcher(api, request), job.fingerprint)
    with on_sigterm(lambda *_: sys.exit(128 + signal.SIGTERM)):
        try:
            _see_through(jobs, job.output, launch)
        except (KeyboardInterrupt, SystemExit) as stop:
            with on_sigterm(signal.SIG_IGN):
                _leave(jobs, interrupted=isinstance(stop, KeyboardInterrupt))
            raise


def _with_room_for(job: Job[StageSettings], launch: LaunchSettings) -> LaunchSettings:
    """The downloads are the least that the cache will hold, so asking for them keeps out no node that would do."""
    size = sum({model.content: model.download_bytes for model in job.models.values()}.values())
    # Kueue never admits a job that requests a resource of which its queue has no quota.
    if launch.ephemeral_storage or launch.queue or CACHE_VARIABLE in launch.env or not size:
        return launch
    return launch.model_copy(update={"ephemeral_storage": f"{ceil(size / 2**20)}Mi"})


def _see_through(jobs: Jobs, output: Output, launch: LaunchSettings) -> None:
    while True:
        job = jobs.next()
        outcome = Follower(jobs.api, jobs.kind, launch, jobs.owner, job).follow()
        is_own = bool(jobs.own)
        jobs.delete_own()
        if outcome.end is End.CANCELLED:
            raise RlhfError(outcome.text)
        if output.finished():  # The artifact has the last word, whatever the job says of itself.
            return
        if not is_own:
            if not jobs.await_removal(job):
                raise RlhfError(f"{outcome.text} The job is another run's, so it was not deleted.")
        elif outcome.end is End.SUCCEEDED:
            raise RlhfError(
                f"The job succeeded, but there is no artifact at {output.location.uri}. "
                "Check that s3_endpoint and volumes give its pods the storage that the launcher sees."
            )
        elif outcome.end is not End.FAILED:
            raise InputError(outcome.text) if outcome.end is End.BAD_INPUT else RlhfError(outcome.text)
        elif jobs.restarts >= launch.max_restarts:
            raise RlhfError(f"The job failed, and max_restarts is {launch.max_restarts}. {outcome.text}")
        else:
            jobs.restarts += 1
            log.info(outcome.text)
            log.info(f"Restart {jobs.restarts} of {launch.max_restarts}, from the last checkpoint.")


def _leave(jobs: Jobs, interrupted: bool) -> None:
    """A step has about a second between SIGTERM and SIGKILL, so this asks only once."""
    if not (name := jobs.own):
        return
    jobs.api.patient = False
    with contextlib.suppress(RlhfError):
        if interrupted or jobs.owner.is_terminating():
            jobs.delete_own()
    title = f"{jobs.kind.name} {name}"
    log.info(f"{title} goes on. The same command follows it again." if jobs.own else f"Deleted {title}.")
