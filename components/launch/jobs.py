"""The jobs that write one output. At most one runs at a time, whichever launcher made it."""

from collections.abc import Callable

from tenacity import Retrying, retry_if_exception, retry_if_not_result, stop_after_delay, wait_fixed

from kfp_rlhf.components.launch import discovery, follow, manifest
from kfp_rlhf.components.launch.api import PODS, Api, Refused, if_permitted, ignoring
from kfp_rlhf.components.launch.diagnosis import condition
from kfp_rlhf.components.launch.manifest import APP_LABEL, ATTEMPT_LABEL, KINDS, OUTPUT_LABEL
from kfp_rlhf.components.launch.merge import merged
from kfp_rlhf.components.launch.network_policy import Policies, delete_unbound, policy_for
from kfp_rlhf.components.launch.owner import Owner
from kfp_rlhf.components.launch.settings import Request
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.components.launch.trainjob import RUNTIMES
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log

CLEARING_SECONDS = 30  # The wait for an ended job to be deleted, and for its pods beyond their grace period.
_FINGERPRINT = "kfp-rlhf/fingerprint"
_RESTARTS = "kfp-rlhf/restarts"
_NO_POLICY = "kfp-rlhf/no-network-policy"


class ClusterJobs:
    def __init__(self, api: Api, owner: Owner, request: Request, fingerprint: str) -> None:
        self.api, self.owner, self.request, self.fingerprint = api, owner, request, fingerprint
        self.kind = KINDS[request.launch.launcher]
        self.own: str | None = None  # The name of the current job, unless it is another run's.
        self.restarts = 0  # An annotation of the job keeps it, so that it outlives the launcher.
        self._attempt = 0
        self._uid: str | None = None  # Of the current job, once it is known.
        self._policies = Policies(api, owner)
        self._selector = f"{OUTPUT_LABEL}={manifest.output_id(request)}"

    def next(self) -> Object:
        """The job to follow: the one that is there, or else a new one."""
        job, self._uid = None, None
        try:
            while job is None:
                # Two jobs must not write checkpoints at once. But a pod on a lost node never goes.
                _wait(self._is_settled, self.request.launch.grace_period + CLEARING_SECONDS)
                job = self._adopt() or self._create()
        except InputError:
            self._policies.withdraw()
            raise
        self._attempt, self._uid = int(job["metadata"]["labels"][ATTEMPT_LABEL]), job["metadata"]["uid"]
        if _NO_POLICY not in job["metadata"]["annotations"]:
            self._policies.bind(job)
        return job

    def delete_own(self) -> None:
        if self.own:
            self.api.delete(self.kind.resource, self.own, self._uid)
            self.own = None
            self._policies.withdraw()

    def await_removal(self, job: Object) -> bool:
        """Wait for another run's launcher to diagnose and delete its job. False if the job stays and has not ended."""
        selector = f"metadata.name={job['metadata']['name']}"
        _wait(lambda: not self.api.find(self.kind.resource, fieldSelector=selector), CLEARING_SECONDS)
        return all(map(self._has_ended, self.api.find(self.kind.resource, fieldSelector=selector)))

    def _is_settled(self) -> bool:
        """Whether there is a job to follow, or else no pod is left of earlier ones."""
        return bool(self._current()) or not self.api.find(PODS, labelSelector=self._selector)

    def _current(self) -> Object | None:
        """The output's job, if any. Deletes ended jobs, except a failed one of ours, which is yet to be diagnosed."""
        jobs = self.api.find(self.kind.resource, labelSelector=self._selector)
        for job in (job for job in jobs if "deletionTimestamp" not in job["metadata"]):
            is_our_failure = condition(job, "Failed") and self.owner.owns(job) and self._is_same_work(job)
            if is_our_failure or not self._has_ended(job):
                return job
            self.api.delete(self.kind.resource, job["metadata"]["name"], job["metadata"]["uid"])
        return None

    def _adopt(self) -> Object | None:
        if not (job := self._current()):
            return None
        name = job["metadata"]["name"]
        if not self._is_same_work(job):
            raise InputError(
                f"{self.kind.name} {name} is writing to {self.request.settings.output} with other settings or inputs. "
                "Choose another output, or delete that job."
            )
        if self.owner.owns(job):
            self.own, self.restarts = name, int(job["metadata"]["annotations"][_RESTARTS])
        log.info(f"Following {self.kind.name} {name}, started {'earlier' if self.own else 'by another run'}.")
        return job

    def _create(self) -> Object | None:
        """Returns None if the name is taken: by another launcher, or by a request of ours whose answer was lost."""
        self._attempt += 1
        built = manifest.build(self.request, self._attempt, discovery.schema_of(self.api, self.kind))
        policy = policy_for(self.request, built)
        notes = {_FINGERPRINT: self.fingerprint, _RESTARTS: str(self.restarts), _NO_POLICY: None if policy else "true"}
        job = self.owner.claim(merged(built.job, {"metadata": {"annotations": notes}}))
        self.own = job["metadata"]["name"]  # Before the request, whose answer a signal may cut off.
        try:
            if policy:
                self._policies.create(policy)
            job = self._send(job, built)
        except Refused as error:
            self.own = None
            if error.status in (400, 403, 422) and not error.lacks_a_right:
                raise InputError(f"{error} Check the launch settings; --dry-run prints the job.") from None
            if error.status != 409:
                raise
            return None
        log.info(f"Created {self.kind.name} {self.own} in the namespace {self.api.namespace}.")
        return job

    def _send(self, job: Object, built: manifest.JobObjects) -> Object:
        if built.runtime:
            with ignoring(409):
                self.api.create(RUNTIMES, built.runtime)
        # The operator's webhook learns of a new runtime a moment later.
        retry = retry_if_exception(lambda error: isinstance(error, Refused) and built.lacks_runtime(error.reason))
        wait, stop = wait_fixed(follow.POLL_SECONDS), stop_after_delay(CLEARING_SECONDS)
        return Retrying(retry=retry, wait=wait, stop=stop, reraise=True)(self.api.create, self.kind.resource, job)

    def _has_ended(self, job: Object) -> bool:
        return bool(condition(job, self.kind.success) or condition(job, "Failed"))

    def _is_same_work(self, job: Object) -> bool:
        return bool(job["metadata"].get("annotations", {}).get(_FINGERPRINT) == self.fingerprint)


def delete_all(api: Api, owner: Owner) -> None:
    """Delete every job that a Workflow owns in the client's namespace."""
    for kind in (kind for kind in KINDS.values() if discovery.is_installed(api, kind)):
        jobs = []
        with if_permitted():  # An account that may not list this kind has run none of it.
            jobs = api.find(kind.resource, labelSelector="=".join(APP_LABEL))
        for job in filter(owner.owns, jobs):
            api.delete(kind.resource, job["metadata"]["name"], job["metadata"]["uid"])
            log.info(f"Deleted {kind.name} {job['metadata']['name']}, whose step is gone.")
    delete_unbound(api, owner)


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    wait, stop = wait_fixed(follow.POLL_SECONDS), stop_after_delay(seconds)
    Retrying(retry=retry_if_not_result(bool), wait=wait, stop=stop, retry_error_callback=lambda _: None)(is_done)
