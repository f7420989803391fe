"""The TrainJob of Kubeflow Trainer 2.2 and later, which fills in and patches a runtime's pod template."""

import copy

from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.components.launch.shapes import Object

_API = "trainer.kubeflow.org/v1alpha1"
_NODE = "node"  # The name of both the replicated job and its container.
# The container's fields that go in `spec.trainer`, and their names there. The rest go in a patch of the runtime.
_TRAINER_FIELDS = {
    "image": "image",
    "command": "command",
    "args": "args",
    "env": "env",
    "resources": "resourcesPerNode",
}


def _spec(template: Object, launch: LaunchSettings) -> Object:
    template = copy.deepcopy(template)
    container = template["spec"]["containers"][0]
    trainer = {there: container.pop(here) for here, there in _TRAINER_FIELDS.items() if here in container}
    replicated_job = {"name": _NODE, "template": {"spec": {"template": template}}}
    patch = {"template": {"spec": {"replicatedJobs": [replicated_job]}}}
    return {
        "runtimeRef": _runtime(launch),
        "trainer": trainer | {"numNodes": launch.nodes, "numProcPerNode": launch.nproc},
        "runtimePatches": [{"manager": "kfp-rlhf/launcher", "trainingRuntimeSpec": patch}],
        **({"activeDeadlineSeconds": launch.deadline} if launch.deadline else {}),
    }


def _runtime(launch: LaunchSettings) -> dict[str, str]:
    kind, _, name = launch.runtime.rpartition("/")
    return {"kind": kind or "ClusterTrainingRuntime", "name": name}


def _needs(launch: LaunchSettings) -> list[tuple[Resource, str]]:
    kind, name = _runtime(launch).values()
    return [(Resource(_API, f"{kind.lower()}s", namespaced=kind == "TrainingRuntime"), name)]


TRAINJOB = JobKind(
    name="TrainJob",
    resource=Resource(_API, "trainjobs"),
    operator="Kubeflow Trainer 2.2 or later",
    container=_NODE,
    success="Complete",
    job_label="jobset.sigs.k8s.io/jobset-name",
    leader_label=("batch.kubernetes.io/job-completion-index", "0"),
    spec=_spec,
    nodes=lambda job: job["spec"]["trainer"].get("numNodes", 1),
    is_suspended=lambda job: bool(job["spec"].get("suspend")),
    needs=_needs,
)
