"""Runs a stage as a job on Kubernetes: finds or creates it, restarts it, and leaves nothing running."""

import contextlib
import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import yaml

from kfp_rlhf.components.launch import follow, manifest
from kfp_rlhf.components.launch.api import PODS, Api, Refused
from kfp_rlhf.components.launch.checks import not_installed
from kfp_rlhf.components.launch.diagnosis import condition
from kfp_rlhf.components.launch.follow import End, Follower, Outcome, Start
from kfp_rlhf.components.launch.manifest import ATTEMPT_LABEL, KINDS, OUTPUT_LABEL
from kfp_rlhf.components.launch.merge import merged
from kfp_rlhf.components.launch.owner import Owner
from kfp_rlhf.components.launch.reach import for_pods, require_reachable
from kfp_rlhf.components.launch.settings import LaunchSettings, Request
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.report import say

_FINGERPRINT = "kfp-rlhf/fingerprint"
_RESTARTS = "kfp-rlhf/restarts"
CLEARING_SECONDS = 30  # For a job's pods to go, beyond their grace period.


def describe(settings: StageSettings, launch: LaunchSettings) -> str:
    request = for_pods(Request(settings, launch))
    try:
        require_reachable(request)
    except InputError as error:
        say(f"Warning: {error}")
    unshared = json.loads(json.dumps(manifest.build(request)))  # YAML would write a shared part as an alias.
    return yaml.safe_dump(unshared, sort_keys=False, allow_unicode=True, width=sys.maxsize).rstrip("\n")


def run(job: Job[StageSettings], launch: LaunchSettings) -> None:
    request = for_pods(Request(job.settings, launch))
    require_reachable(request)
    launcher = _Launcher(job, request)
    with _on_sigterm(lambda *_: sys.exit(128 + signal.SIGTERM)):
        try:
            launcher.run()
        except (KeyboardInterrupt, SystemExit) as stop:
            with _on_sigterm(signal.SIG_IGN):
                launcher.leave(interrupted=isinstance(stop, KeyboardInterrupt))
            raise


class _Launcher:
    def __init__(self, work: Job[StageSettings], request: Request) -> None:
        self.work, self.request, self.launch = work, request, request.launch
        self.kind = KINDS[self.launch.launcher]
        self.selector = f"{OUTPUT_LABEL}={manifest.output_id(request)}"
        self.api = Api(self.launch.namespace)
        self.owner = Owner.find(self.api)
        self.own_job: str | None = None  # The name of the one to delete, if this run is cancelled.
        self.restarts = 0
        self.start = Start()

    def run(self) -> None:
        attempt = 1
        while True:
            job = self._find_or_create(attempt)
            attempt = int(job["metadata"]["labels"][ATTEMPT_LABEL]) + 1
            outcome = Follower(self.api, self.kind, self.launch, self.owner, job).follow(self.start)
            is_own = self.own_job is not None
            self._delete_own()
            if outcome.end is End.CANCELLED:
                raise RlhfError(outcome.text)
            if self.work.output.finished():
                return
            if is_own:
                self._allow_restart(outcome)
            else:
                self._await_removal(job)

    def leave(self, interrupted: bool) -> None:
        """A step has about a second between SIGTERM and SIGKILL, so this asks only once."""
        self.api.patient = False
        with contextlib.suppress(RlhfError):
            if self.own_job and (interrupted or self.owner.is_terminating()):
                name = self.own_job
                self._delete_own()
                say(f"Deleted {self.kind.name} {name}.")
        if self.own_job:
            say(f"{self.kind.name} {self.own_job} goes on. The same command follows it again.")

    def _find(self) -> Object | None:
        """The job that is writing this output already: ours from before a restart, or another run's."""
        try:
            jobs = self.api.find(self.kind.resource, labelSelector=self.selector)
        except Refused as error:
            raise InputError(not_installed(self.kind)) if error.status == 404 else error from None
        for job in jobs:
            name, notes = job["metadata"]["name"], job["metadata"].get("annotations", {})
            is_same_work, is_own = (
                notes.get(_FINGERPRINT) == self.work.output.manifest.fingerprint,
                self.owner.owns(job),
            )
            if "deletionTimestamp" in job["metadata"]:
                continue
            # Our own failure still has its reason to give. Any other job that has ended is only in the way.
            if condition(job, self.kind.success) or (condition(job, "Failed") and not (is_own and is_same_work)):
                self.api.delete(self.kind.resource, name)
            elif is_same_work:
                say(f"Following {self.kind.name} {name}, started {'earlier' if is_own else 'by another run'}.")
                self.own_job = name if is_own else None
                self.restarts = int(notes.get(_RESTARTS, 0)) if is_own else self.restarts
                return job
            else:
                raise InputError(
                    f"{self.kind.name} {name} is writing to {self.work.output.location.uri} with other settings or "
                    "inputs. Choose another output, or delete that job."
                )
        return None

    def _find_or_create(self, attempt: int) -> Object:
        notes = {_FINGERPRINT: self.work.output.manifest.fingerprint, _RESTARTS: str(self.restarts)}
        job = self.owner.claim(merged(manifest.build(self.request, attempt), {"metadata": {"annotations": notes}}))
        name = job["metadata"]["name"]
        if other := self._await_earlier_pods():
            return other
        self.own_job = name  # Before the request, whose answer a signal may cut off.
        try:
            created = self.api.create(self.kind.resource, job)
        except Refused as error:
            self.own_job = None
            if error.status == 409:  # A request whose answer was lost, or another launcher, got there first.
                return self._find_or_create(attempt + 1)
            if error.status in (400, 422):
                raise InputError(f"{error} Check the launch settings; --dry-run prints the job.") from None
            raise
        say(f"Created {self.kind.name} {name} in the namespace {self.api.namespace}.")
        return created

    def _await_earlier_pods(self) -> Object | None:
        """Two jobs must not write checkpoints at once. Gives the job that another launcher has made meanwhile."""
        began = time.monotonic()
        limit = began + self.launch.grace_period + CLEARING_SECONDS  # A pod on a lost node never goes.
        while (
            not (job := self._find()) and self.api.find(PODS, labelSelector=self.selector) and time.monotonic() < limit
        ):
            time.sleep(follow.POLL_SECONDS)
        self.start.since += time.monotonic() - began
        return job

    def _allow_restart(self, outcome: Outcome) -> None:
        """Raises unless another attempt is in order."""
        match outcome.end:
            case End.BAD_INPUT:
                raise InputError(outcome.text)
            case End.HOPELESS:
                raise RlhfError(outcome.text)
            case End.SUCCEEDED:
                raise RlhfError(
                    f"The job succeeded, but there is no artifact at {self.work.output.location.uri}. "
                    "Check that s3_endpoint and volumes give its pods the storage that the launcher sees."
                )
            case End.NOT_STARTED if time.monotonic() - self.start.since < self.launch.start_timeout:
                say("The workers stopped waiting for the master to start. Creating the job again.")
            case End.NOT_STARTED:
                raise RlhfError(
                    f"The job did not start in {self.launch.start_timeout} s. {self.start.obstacle or outcome.text}"
                )
            case _ if self.restarts >= self.launch.max_restarts:
                raise RlhfError(f"The job failed, after {self.restarts} restarts (max_restarts). {outcome.text}")
            case _:
                self.restarts, self.start = self.restarts + 1, Start()
                say(outcome.text)
                say(f"Restart {self.restarts} of {self.launch.max_restarts}, from the last checkpoint.")

    def _await_removal(self, job: Object) -> None:
        """Another run's job did not do the work. Its launcher, if it still has one, gets time to say why."""
        name, limit = job["metadata"]["name"], time.monotonic() + CLEARING_SECONDS
        while self.api.find(self.kind.resource, fieldSelector=f"metadata.name={name}"):
            if time.monotonic() >= limit:
                self.api.delete(self.kind.resource, name)
                break
            time.sleep(follow.POLL_SECONDS)
        self.start = Start()

    def _delete_own(self) -> None:
        if self.own_job:
            self.api.delete(self.kind.resource, self.own_job)
            self.own_job = None


@contextlib.contextmanager
def _on_sigterm(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one may set a handler.
        yield
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
