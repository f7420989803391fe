"""The PyTorchJob of Kubeflow's training operator 1.x."""

from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.merge import merged
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.components.launch.shapes import Object

# The operator puts this container in each worker, to wait for the master's name. It gives up after 200 seconds.
WAIT_FOR_MASTER = "init-pytorch"
_A_DAY = 24 * 60 * 60


def _spec(template: Object, launch: LaunchSettings) -> Object:
    template = merged({"spec": {"automountServiceAccountToken": False}}, template)
    # The operator would restart one pod at a time, which a process group does not survive.
    roles = {
        role: {"replicas": replicas, "restartPolicy": "Never", "template": template}
        for role, replicas in (("Master", 1), ("Worker", launch.nodes - 1))
        if replicas
    }
    # The launcher deletes its job. These two clear up when no launcher is left.
    policy = {"cleanPodPolicy": "Running", "ttlSecondsAfterFinished": _A_DAY}
    return {
        "nprocPerNode": str(launch.nproc),
        "runPolicy": policy | ({"activeDeadlineSeconds": launch.deadline} if launch.deadline else {}),
        "pytorchReplicaSpecs": roles,
    }


PYTORCHJOB = JobKind(
    name="PyTorchJob",
    resource=Resource("kubeflow.org/v1", "pytorchjobs"),
    operator="Kubeflow's training operator 1.9",
    container="pytorch",
    success="Succeeded",
    job_label="training.kubeflow.org/job-name",
    leader_label=("training.kubeflow.org/replica-type", "master"),
    spec=_spec,
    nodes=lambda job: sum(role.get("replicas", 1) for role in job["spec"]["pytorchReplicaSpecs"].values()),
    is_suspended=lambda job: bool(job["spec"].get("runPolicy", {}).get("suspend")),
)
