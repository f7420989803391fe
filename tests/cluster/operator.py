"""Stands in for training-operator 1.9, for Trainer 2.3 with JobSet, and for Kueue.

`make test-cluster` meets the real ones, but for Kueue. What they do differently belongs here too.
"""

import copy
import re
import zlib
from datetime import UTC, datetime

from tests.cluster.client import API_VERSIONS, ApiError
from tests.cluster.kubelet import now

_PREFIX = "training.kubeflow.org"


class Operator:
    def __init__(self, admin):
        self.admin = admin
        self.seen = {}  # Every job that there has been, as it was created, by UID.
        self.is_running = True
        self._suspended = set()  # Any other pod that is being deleted counts as failed.

    def suspend(self, job, suspend=True):
        """What Kueue does to hold a job back or take its quota away, and with False, to admit it."""
        spec = {"suspend": suspend} if job["kind"] == "TrainJob" else {"runPolicy": {"suspend": suspend}}
        self.admin.patch(job["kind"], job["metadata"]["name"], {"spec": spec})

    def step(self):
        for job in [*self.admin.list("PyTorchJob"), *self.admin.list("TrainJob")] if self.is_running else []:
            is_new = job["metadata"]["uid"] not in self.seen
            if is_new and "kueue.x-k8s.io/queue-name" in job["metadata"].get("labels", {}):
                self.suspend(job)
            else:
                self._reconcile(job)
            self.seen.setdefault(job["metadata"]["uid"], job)

    def _reconcile(self, job):
        is_v2 = job["kind"] == "TrainJob"
        policy = job["spec"] if is_v2 else job["spec"].get("runPolicy", {})
        wanted = _trainjob_pods(job, self.admin) if is_v2 else pytorchjob_pods(job)
        owned = [pod for pod in self.admin.list("Pod") if _owner(job) in pod["metadata"].get("ownerReferences", [])]
        phases = {pod["metadata"]["name"]: pod["status"]["phase"] for pod in owned}
        leaving = {pod["metadata"]["name"] for pod in owned if "deletionTimestamp" in pod["metadata"]}
        age = datetime.now(UTC) - datetime.fromisoformat(job["metadata"]["creationTimestamp"])

        if {each["type"] for each in job.get("status", {}).get("conditions", [])} & {"Succeeded", "Complete", "Failed"}:
            if is_v2 or policy.get("cleanPodPolicy") == "Running":
                left = [
                    name for name, phase in phases.items() if phase in ("Pending", "Running") and name not in leaving
                ]
                self._delete(left)
                for name in left if not is_v2 else []:
                    self._record(job, "Normal", "SuccessfulDeletePod", f"Deleted pod: {name}")
        elif policy.get("suspend"):
            self._suspended |= set(phases)
            self._delete(phases)
        elif age.total_seconds() > policy.get("activeDeadlineSeconds", float("inf")):
            self._delete(phases)
            reason = "DeadlineExceeded" if is_v2 else "PyTorchJobFailed"
            self._conclude(job, "Failed", reason, "the job was active longer than its deadline")
        elif all(phases.get(name) == "Succeeded" for name in wanted):
            self._conclude(job, "Complete" if is_v2 else "Succeeded", "Finished", "the job has finished")
        elif ("Failed" in phases.values() or leaving - self._suspended) and not is_v2:
            self._conclude(job, "Failed", "PyTorchJobFailed", "1 replica(s) failed")
        else:
            for name in [name for name in wanted if name not in phases]:
                self._create(job, name, wanted[name])

    def _create(self, job, name, template):
        metadata = template["metadata"] | {"name": name, "ownerReferences": [_owner(job)]}
        try:
            self.admin.create({"kind": "Pod", "metadata": metadata, "spec": template["spec"]})
        except ApiError as error:
            self._record(job, "Warning", "FailedCreatePod", f"Error creating: {error}")

    def _record(self, job, kind, reason, message):
        about = _owner(job) | {"namespace": self.admin.namespace}
        name = f"{about['uid']}-{zlib.crc32(message.encode())}"  # So that a repeat is refused.
        event = {"type": kind, "reason": reason, "message": message, "lastTimestamp": now()}
        self.admin.create({"kind": "Event", "metadata": {"name": name}, "involvedObject": about, **event})

    def _delete(self, names):
        for name in names:
            self.admin.delete("Pod", name)

    def _conclude(self, job, kind, reason, message):
        done = {"type": kind, "status": "True", "reason": reason, "message": message, "lastTransitionTime": now()}
        # The end is not always the last entry.
        conditions = [done, done | {"type": "Suspended", "status": "False", "reason": "Resumed", "message": "resumed"}]
        self.admin.patch(job["kind"], job["metadata"]["name"], {"status": {"conditions": conditions}}, "status")


def _owner(job):
    return {"apiVersion": API_VERSIONS[job["kind"]], "kind": job["kind"]} | {
        key: job["metadata"][key] for key in ("name", "uid")
    }


def pytorchjob_pods(job):
    """Each pod's template by its name. With no Master, the operator says nothing of ranks or of where to meet."""
    name, [(role, workers)] = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"].items()
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,51}[a-z0-9])?", name), "the name must leave room for a Service's suffix"
    assert (role, workers["restartPolicy"]) == ("Worker", "Never"), (
        "a Master brings an init container that runs as root"
    )
    variables = {"PET_NNODES": workers["replicas"], "PET_NPROC_PER_NODE": job["spec"].get("nprocPerNode", "auto")}
    pods = {}
    for index in range(workers["replicas"]):
        template = pods[f"{name}-worker-{index}"] = copy.deepcopy(workers["template"])
        containers = template["spec"]["containers"]
        assert "pytorch" in [container["name"] for container in containers]
        assert all(container.get("image") for container in containers)
        labels = {"job-name": name, "replica-type": "worker", "replica-index": str(index)}
        _label(template, {f"{_PREFIX}/{key}": value for key, value in labels.items()})
        for container in containers:
            _set_variables(container, {"PYTHONUNBUFFERED": 1} | variables)
        template["spec"]["restartPolicy"] = "Never"
    return pods


def _trainjob_pods(job, admin):
    """The runtime's template, with the patches and `trainer` applied. The assertions are the admission webhook's."""
    name, trainer, reference = job["metadata"]["name"], job["spec"]["trainer"], job["spec"]["runtimeRef"]
    runtime = admin.get(reference["kind"], reference["name"])
    assert runtime, "the runtime must exist"
    assert not [entry for entry in trainer.get("env", []) if entry["name"].startswith("PET_")]
    base = _node_template(runtime["spec"])
    container = base["spec"]["containers"][0]
    for patch in job["spec"].get("runtimePatches", []):
        assert re.fullmatch(r"[a-z0-9.-]+/\S+", patch["manager"]), "a manager is a domain-prefixed path"
        changes = copy.deepcopy(_node_template(patch["trainingRuntimeSpec"]))
        for each in changes["spec"].pop("containers", []):
            assert each["name"] == "node"
            assert "env" not in each
            container |= each
        base = {part: base.get(part, {}) | changes.get(part, {}) for part in ("metadata", "spec")}
    container |= {key: trainer[key] for key in ("image", "command", "args", "env") if key in trainer}
    container["resources"] = trainer.get("resourcesPerNode", {})
    base["spec"].setdefault("restartPolicy", "OnFailure")  # JobSet's default.
    pods, nodes = {}, trainer["numNodes"]
    for index in range(nodes):
        template = pods[f"{name}-node-0-{index}"] = copy.deepcopy(base)
        _label(
            template, {"jobset.sigs.k8s.io/jobset-name": name, "batch.kubernetes.io/job-completion-index": str(index)}
        )
        variables = _torchrun(f"{name}-node-0-0.{name}", 29500, nodes, trainer["numProcPerNode"], index)
        _set_variables(template["spec"]["containers"][0], variables)
    return pods


def _node_template(spec):
    (node,) = spec["template"]["spec"]["replicatedJobs"]
    assert node["name"] == "node"
    return node["template"]["spec"]["template"]


def _torchrun(master, port, nodes, nproc, rank):
    values = {"MASTER_ADDR": master, "MASTER_PORT": port, "NNODES": nodes, "NPROC_PER_NODE": nproc, "NODE_RANK": rank}
    return {f"PET_{name}": value for name, value in values.items()}


def _label(template, labels):
    template.setdefault("metadata", {}).setdefault("labels", {}).update(labels)


def _set_variables(container, variables):
    container.setdefault("env", []).extend({"name": name, "value": str(value)} for name, value in variables.items())
