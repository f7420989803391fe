"""The TrainJob of Kubeflow Trainer 2.1 and later, which fills in and patches a runtime's pod template.

Each release lets a job patch other fields of a pod. 2.1 has no security context, 2.2 no grace period, and none a
priority class. A job that needs such a field, and names no runtime, gets a runtime of its own that holds it.
"""

import copy
from collections.abc import Collection
from typing import NamedTuple, Self

from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.store import digest

_API = "trainer.kubeflow.org/v1alpha1"
RUNTIMES = Resource(_API, "trainingruntimes")
_NODE = "node"  # The name of both the replicated job and its container.
_GRACE, _USUAL_GRACE = "terminationGracePeriodSeconds", 30
_TRAINER_FIELDS = ("image", "command", "args", "env")  # The container's fields that go in `spec.trainer` as they are.


class _Fields(NamedTuple):
    """The fields that a release of Trainer accepts. The defaults are those of 2.3."""

    job: Collection[str] = ("runtimePatches", "activeDeadlineSeconds")
    pod: Collection[str] = (
        *("affinity", "containers", "imagePullSecrets", "initContainers", "nodeSelector", "schedulingGates"),
        *("securityContext", "serviceAccountName", "tolerations", "volumes", _GRACE),
    )
    container: Collection[str] = ("name", "securityContext", "volumeMounts")

    @classmethod
    def of(cls, schema: Object | None) -> Self:
        job = _below(schema or {}, "spec")
        patched = "runtimePatches trainingRuntimeSpec template spec replicatedJobs template spec template spec"
        pod = _below(job, patched) or _below(job, "podTemplateOverrides spec")
        return cls(job["properties"], pod["properties"], _below(pod, "containers")["properties"]) if pod else cls()


def _below(schema: Object, path: str) -> Object:
    for name in path.split():
        schema = schema.get("properties", {}).get(name, {})
        schema = schema.get("items", schema)
    return schema


def _parts(template: Object, launch: LaunchSettings, schema: Object | None) -> tuple[Object, Object | None]:
    takes, template = _Fields.of(schema), copy.deepcopy(template)
    pod, container = template["spec"], template["spec"]["containers"][0]
    trainer = {name: container.pop(name) for name in _TRAINER_FIELDS if name in container}
    if "resources" in container:
        trainer["resourcesPerNode"] = container.pop("resources")
    if _GRACE not in takes.pod and pod.get(_GRACE) == _USUAL_GRACE:
        del pod[_GRACE]

    runtime = None
    kind, _, name = launch.runtime.rpartition("/")
    if "runtime" in launch.model_fields_set:
        # The user's runtime must then meet the namespace's security level. The server names any other stray field.
        if "securityContext" not in takes.container:
            container.pop("securityContext", None)
    elif any(rest := [_take_out(pod, takes.pod), _take_out(container, takes.container)]):
        runtime = _runtime(*rest)
        kind, name = runtime["kind"], runtime["metadata"]["name"]

    spec: Object = {
        "runtimeRef": {"kind": kind or "ClusterTrainingRuntime", "name": name},
        "trainer": trainer | {"numNodes": launch.nodes, "numProcPerNode": launch.nproc},
    }
    if launch.deadline and "activeDeadlineSeconds" in takes.job:
        spec |= {"activeDeadlineSeconds": launch.deadline}
    if "runtimePatches" not in takes.job:
        return spec | {"podTemplateOverrides": [template | {"targetJobs": [{"name": _NODE}]}]}, runtime
    patch = {"manager": "kfp-rlhf/launcher", "trainingRuntimeSpec": _job_set({"spec": {"template": template}})}
    return spec | {"runtimePatches": [patch]}, runtime


def _take_out(fields: Object, but: Collection[str]) -> Object:
    return {name: fields.pop(name) for name in list(fields) if name not in but}


def _runtime(pod: Object, container: Object) -> Object:
    """A TrainingRuntime with these fields. It is named by its content, so jobs share it and none deletes it."""
    job = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"template": {"spec": pod | {"containers": [{"name": _NODE} | container]}}},
    }
    spec: Object = {"mlPolicy": {"torch": {}}} | _job_set(job)
    metadata = {"name": f"kfp-rlhf-{digest(spec)[:12]}", "labels": {"app.kubernetes.io/name": "kfp-rlhf"}}
    return {"apiVersion": _API, "kind": "TrainingRuntime", "metadata": metadata, "spec": spec}


def _job_set(job: Object) -> Object:
    return {"template": {"spec": {"replicatedJobs": [{"name": _NODE, "template": job}]}}}


def named_runtimes(job: Object) -> list[tuple[Resource, str]]:
    match job["spec"]:
        case {"runtimeRef": {"kind": kind, "name": name}}:
            return [(Resource(_API, f"{kind.lower()}s", namespaced=kind == "TrainingRuntime"), name)]
    return []


TRAINJOB = JobKind(
    name="TrainJob",
    resource=Resource(_API, "trainjobs"),
    operator="Kubeflow Trainer 2.1 or later",
    container=_NODE,
    success="Complete",
    job_label="jobset.sigs.k8s.io/jobset-name",
    leader_label=("batch.kubernetes.io/job-completion-index", "0"),
    parts=_parts,
    nodes=lambda job: job["spec"]["trainer"].get("numNodes", 1),
    is_suspended=lambda job: bool(job["spec"].get("suspend")),
    varies=True,
)
