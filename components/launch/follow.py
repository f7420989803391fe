"""Follows one job to its end. It polls, so an outage leaves nothing to repair."""

import time
from datetime import UTC, datetime

from kfp_rlhf.components.launch import diagnosis
from kfp_rlhf.components.launch.api import EVENTS, PODS, Api, Refused
from kfp_rlhf.components.launch.diagnosis import Cause, Fault, condition
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.logs import LogStream
from kfp_rlhf.components.launch.owner import Owner
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.log import log

POLL_SECONDS = 1.0
# A failure can be reported before its cause is, so the other pods get a moment to tell theirs.
SETTLE_SECONDS = 5.0


class JobFailed(RlhfError):
    """The job failed in a way that a restart may mend."""


class Cancelled(RlhfError):
    """The Workflow that owns the job is terminating."""


class Follower:
    def __init__(self, api: Api, kind: JobKind, launch: LaunchSettings, owner: Owner, job: Object) -> None:
        self.api, self.kind, self.launch, self.owner = api, kind, launch, owner
        self.name, self.uid = job["metadata"]["name"], job["metadata"]["uid"]
        self.title = f"{kind.name} {self.name}"
        self.log = LogStream(api, kind.container)
        self.known: dict[str, Object] = {}  # Each pod as it was last seen, by UID.
        self.dismissed: set[str] = set()  # Pods that a queue took back.
        self.faults: dict[str, Fault] = {}
        self.running = False
        self.waiting_since = time.monotonic()  # When the wait for all pods to run began.
        self.obstacle: str | None = None
        self.status = ""

    def follow(self) -> RlhfError | None:
        """Wait for the job to end. Returns what went wrong, or None if it succeeded."""
        failing_since = None
        while True:
            # The pods are read first, so that the job shows whatever has removed one, such as a queue.
            pods, job = self._pods(), self._job()
            self._stream(pods)
            if self.owner.is_terminating():
                return Cancelled("The run was cancelled.")
            if job is None:
                return RlhfError(f"{self.title} was deleted. The same command resumes.")
            if condition(job, self.kind.success):
                self._stream(self._pods())
                return None

            failed = condition(job, "Failed")
            if not failed and self.kind.is_suspended(job):
                self._dismiss(pods)
                self._queue()
                failing_since = None
            elif self._note_faults(pods, job_failed=bool(failed or self.faults)) or failed:
                failing_since = failing_since or time.monotonic()
                ended = failed and not any(pod["status"].get("phase") == "Running" for pod in pods)
                if ended or time.monotonic() - failing_since >= SETTLE_SECONDS:
                    return self._failure(failed)
            elif any(map(diagnosis.is_gated, pods)):
                self._queue()
            elif error := self._past_deadline(pods) or self._check_start(job, pods):
                return error
            time.sleep(POLL_SECONDS)

    def _pods(self) -> list[Object]:
        pods = self.api.find(PODS, labelSelector=f"{self.kind.job_label}={self.name}")
        return [pod for pod in pods if pod["metadata"]["uid"] not in self.dismissed]

    def _job(self) -> Object | None:
        # This lists, since a server that is starting up may answer a plain `get` with Not Found.
        for job in self.api.find(self.kind.resource, fieldSelector=f"metadata.name={self.name}"):
            if job["metadata"]["uid"] == self.uid and "deletionTimestamp" not in job["metadata"]:
                return job
        return None

    def _stream(self, pods: list[Object]) -> None:
        for pod in pods:
            if self.kind.leader_label in pod["metadata"]["labels"].items() and pod["status"]["phase"] != "Pending":
                self.log.advance(pod["metadata"]["name"])

    def _dismiss(self, pods: list[Object]) -> None:
        self.dismissed |= {*self.known, *(pod["metadata"]["uid"] for pod in pods)}
        self.known, self.faults, self.running = {}, {}, False

    def _queue(self) -> None:
        self.waiting_since, self.obstacle = time.monotonic(), None
        self._log_status(f"{self.title} is waiting in its queue.")

    def _note_faults(self, pods: list[Object], job_failed: bool) -> bool:
        """Keep each pod's first fault, unless it later reports bad input. Returns whether there is any."""
        present = {pod["metadata"]["uid"]: pod for pod in pods}
        self.known |= present
        for uid, pod in self.known.items():
            fault = diagnosis.fault(pod, gone=uid not in present, job_failed=job_failed)
            if fault and (uid not in self.faults or fault.cause is Cause.INPUT):
                self.faults[uid] = fault
        return bool(self.faults)

    def _failure(self, failed: Object | None) -> RlhfError:
        self._stream(pods := self._pods())
        self._note_faults(pods, job_failed=True)
        said = diagnosis.explain(failed or {})
        if "deadline" in said.lower():
            return RlhfError(f"{self.title} passed its deadline ({said}). The same command resumes.")
        if not self.faults:
            return JobFailed(f"{self.title} failed ({said}).")
        fault = diagnosis.likeliest(self.faults.values(), self._events(f"involvedObject.uid={self.uid}"))
        if fault.cause is Cause.INPUT:
            return InputError(fault.text)
        return JobFailed(fault.text + self.log.last_lines(fault))

    def _past_deadline(self, pods: list[Object]) -> RlhfError | None:
        """Enforce the deadline, as Trainer 2.1 does not. Other operators start counting earlier, and act first."""
        starts = [datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) for pod in pods]
        if self.launch.deadline and starts and (datetime.now(UTC) - min(starts)).total_seconds() > self.launch.deadline:
            return RlhfError(f"{self.title} passed its deadline. The same command resumes.")
        return None

    def _check_start(self, job: Object, pods: list[Object]) -> RlhfError | None:
        self.running = self.running or sum(map(diagnosis.has_started, pods)) >= self.kind.nodes(job)
        if self.running:
            self._log_status(f"{self.title} is running.")
            return None
        obstacle = next(filter(None, map(diagnosis.obstacle, pods)), None)
        if obstacle := obstacle or diagnosis.warning(job, self._events("type=Warning")):
            self.obstacle = obstacle
            self._log_status(obstacle)
        if time.monotonic() - self.waiting_since < self.launch.start_timeout:
            return None
        silence = "Its pods are still being set up." if pods else f"It has no pods. Is {self.kind.operator} running?"
        return RlhfError(
            f"{self.title} did not start in {self.launch.start_timeout} s. {self.obstacle or silence} "
            "If it only needs longer, raise start_timeout."
        )

    def _events(self, selector: str) -> list[Object]:
        try:
            return self.api.find(EVENTS, fieldSelector=selector)
        except Refused:  # KFP's own account may not list events, and the job does not depend on them.
            return []

    def _log_status(self, status: str) -> None:
        if status != self.status:
            self.status = status
            log.info(status)
