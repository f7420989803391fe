"""The PyTorchJob of Kubeflow's training operator 1.x.

All of its pods are Workers. Given a Master, the operator puts an init container in each worker, which the `restricted`
Pod Security level refuses, a closed cluster cannot pull, and which holds back the worker's own image. torchrun waits
for its first node by itself.
"""

from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.merge import merged
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.components.launch.shapes import Object

_CONTAINER = "pytorch"
_JOB_LABEL, _INDEX_LABEL = "training.kubeflow.org/job-name", "training.kubeflow.org/replica-index"
_A_DAY = 24 * 60 * 60
# The operator names a Service after each pod, and sets PET_NNODES and PET_NPROC_PER_NODE.
_RENDEZVOUS = [
    {"name": "RLHF_JOB", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{_JOB_LABEL}']"}}},
    {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{_INDEX_LABEL}']"}}},
    {"name": "PET_MASTER_ADDR", "value": "$(RLHF_JOB)-worker-0"},
    {"name": "PET_MASTER_PORT", "value": "23456"},
]


def _parts(template: Object, launch: LaunchSettings, schema: Object | None) -> tuple[Object, None]:
    pod = {"automountServiceAccountToken": False, "containers": [{"name": _CONTAINER, "env": _RENDEZVOUS}]}
    # The operator would restart one pod at a time, which a process group does not survive.
    workers = {"replicas": launch.nodes, "restartPolicy": "Never", "template": merged({"spec": pod}, template)}
    # The launcher deletes its job. These two clear up when no launcher is left.
    policy = {"cleanPodPolicy": "Running", "ttlSecondsAfterFinished": _A_DAY}
    policy |= {"activeDeadlineSeconds": launch.deadline} if launch.deadline else {}
    return {"nprocPerNode": str(launch.nproc), "runPolicy": policy, "pytorchReplicaSpecs": {"Worker": workers}}, None


PYTORCHJOB = JobKind(
    name="PyTorchJob",
    resource=Resource("kubeflow.org/v1", "pytorchjobs"),
    operator="Kubeflow's training operator 1.9",
    container=_CONTAINER,
    success="Succeeded",
    job_label=_JOB_LABEL,
    leader_label=(_INDEX_LABEL, "0"),
    parts=_parts,
    nodes=lambda job: sum(role.get("replicas", 1) for role in job["spec"]["pytorchReplicaSpecs"].values()),
    is_suspended=lambda job: bool(job["spec"].get("runPolicy", {}).get("suspend")),
)
