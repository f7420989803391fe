"""Works out what went wrong from the status of a job and its pods."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.runtime.failure import read_failure
from kfp_rlhf.trainer.runtime.out_of_memory import LESS_MEMORY

_PEER_ERROR = re.compile(r"^Dist\w+Error|Connection (closed|reset) by peer|NCCL|no sign of life")


class Cause(IntEnum):
    """When one pod fails, its peers fail too. Of several faults, the first here is the likeliest cause."""

    INPUT = auto()
    LOST = auto()
    KILLED = auto()
    ERROR = auto()
    PEER = auto()  # The error reports only a broken connection to another process.
    CLEARED = auto()  # The pod was deleted when the job had failed already, as the operator does to survivors.


@dataclass(frozen=True, order=True)
class Fault:
    cause: Cause
    time: str
    pod: str
    text: str
    container: str | None = None
    restarted: bool = False  # Then the previous container's log shows the fault.


def condition(resource: Object, kind: str, status: str = "True") -> Object | None:
    conditions = resource.get("status", {}).get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def explain(status: Object) -> str:
    return ": ".join(status[key].strip().rstrip(".") for key in ("reason", "message") if status.get(key))


def lost(pod: str, why: str) -> Fault:
    return Fault(Cause.LOST, "", pod, f"Pod {pod} was lost ({why}).")


def fault(pod: Object, gone: bool, job_failed: bool) -> Fault | None:
    """The pod's fault, if it has one. A container that was restarted in place still counts as failed."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if status.get("phase") == "Succeeded":
        return None
    crashes = [crash for container in _containers(pod) if (crash := _crash(name, container))]
    if disruption := condition(pod, "DisruptionTarget"):
        crashes.append(lost(name, explain(disruption)))
    elif status.get("phase") == "Failed" and (status.get("reason") or not crashes):
        crashes.append(lost(name, explain(status) or "it failed with no reason given"))
    elif gone or "deletionTimestamp" in pod["metadata"]:
        deleted = replace(lost(name, "it was deleted"), cause=Cause.CLEARED if job_failed else Cause.LOST)
        crashes = [*(crash for crash in crashes if crash.cause in (Cause.INPUT, Cause.KILLED)), deleted]
    return min(crashes, default=None)


def _crash(pod: str, container: Object) -> Fault | None:
    current = container.get("state", {}).get("terminated")
    ended = current or container.get("lastState", {}).get("terminated")
    if not ended or ended["exitCode"] == 0:
        return None
    recorded = read_failure(ended.get("message", ""))
    if isinstance(recorded, InputError):
        cause, text = Cause.INPUT, f"{recorded} (In pod {pod}.)"
    elif ended.get("reason") == "OOMKilled":
        cause, text = Cause.KILLED, f"Pod {pod} ran out of memory (OOMKilled). Raise memory, or {LESS_MEMORY}."
    elif recorded:
        cause = Cause.PEER if _PEER_ERROR.search(str(recorded)) else Cause.ERROR
        text = f"Pod {pod} failed: {str(recorded).rstrip('.')}."
    else:
        cause = Cause.ERROR
        text = f"Pod {pod} failed: {container['name']} exited with {ended['exitCode']} ({explain(ended)})."
    restarted = "running" in container.get("state", {})
    return Fault(cause, ended.get("finishedAt") or "", pod, text, container["name"], restarted)


def likeliest(faults: Iterable[Fault], events: list[Object]) -> Fault:
    """The likeliest cause. Once a pod is deleted the operator deletes the rest, and only its events name those."""
    cleared = {event["message"].rpartition(" ")[2] for event in events if event["reason"] == "SuccessfulDeletePod"}
    return min(faults, key=lambda fault: (fault.cause, fault.pod in cleared, fault))


def has_started(pod: Object) -> bool:
    """A pod is Pending until its images are pulled and its init containers are done."""
    return pod.get("status", {}).get("phase") in ("Running", "Succeeded")


def is_gated(pod: Object) -> bool:
    """A queue may hold a pod back, as well as a whole job."""
    return bool(pod["spec"].get("schedulingGates"))


def obstacle(pod: Object) -> str | None:
    """Why a pod has not started, according to its status."""
    name = pod["metadata"]["name"]
    if unscheduled := condition(pod, "PodScheduled", "False"):
        return f"Pod {name} cannot be scheduled ({explain(unscheduled)})."
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
            return f"Pod {name} cannot start ({explain(waiting)})."
    return None


def warning(job: Object, events: list[Object]) -> str | None:
    """The latest warning about a job or its parts. A refused pod and a missing volume are reported nowhere else."""
    name, created = job["metadata"]["name"], job["metadata"]["creationTimestamp"]
    found = [
        (time, explain(event))
        for event in events
        if f"{event['involvedObject'].get('name')}-".startswith(f"{name}-")
        and (time := event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]) >= created
    ]
    return f"{max(found)[1]}." if found else None


def _containers(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
