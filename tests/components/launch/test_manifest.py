import json
import subprocess
import sys

import pytest
import yaml

from kfp_rlhf.components.launch import Request, describe
from kfp_rlhf.trainer.errors import InputError

SFT = {"model": "org/model", "data": "s3://bucket/data", "output": "s3://bucket/out", "launcher": "pytorchjob"}
EVERYTHING = {
    "nodes": 3,
    "gpus": 2,
    "cpu": 8,
    "memory": "32Gi",
    "ephemeral_storage": "200Gi",
    "image": "registry.example/trainer:python3.11",
    "image_pull_secrets": ["pull"],
    "service_account": "kfp-rlhf",
    "node_selector": {"pool": "gpu"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "volumes": [{"mountPath": "/data", "readOnly": True, "persistentVolumeClaim": {"claimName": "data"}}],
    "env": {"NCCL_DEBUG": "INFO", "A": {"secret": "hub", "key": "more"}, "B": {"secret": "hub", "key": "more"}},
    "s3_secret": "s3",
    "s3_endpoint": "http://s3.example:9000",
    "hub_secret": "hub",
    "deadline": 3600,
    "grace_period": 90,
    "pod_patch": {"metadata": {"labels": {"team": "nlp"}}},
    "patch": {"metadata": {"annotations": {"cost": "research"}}},
}


def manifest(**values):
    _, job = yaml.safe_load_all(describe(Request.parse("sft", SFT | values, "test")))
    return job


def roles(**values):
    return manifest(**values)["spec"]["pytorchReplicaSpecs"]


def container(**values):
    return roles(**values)["Worker"]["template"]["spec"]["containers"][0]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["pytorchjob", "trainjob"])
def test_every_setting_passes_strict_validation_and_reaches_restricted_pods(play, cluster, launcher):
    cluster.secret("s3", {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_SESSION_TOKEN": "soon"})
    cluster.secret("hub", {"HF_TOKEN": "token", "more": "$(kept)"})
    job = cluster.admin.create(manifest(**EVERYTHING, launcher=launcher))

    assert job["metadata"]["annotations"] == {"cost": "research"}
    assert job["spec"].get("runPolicy", job["spec"])["activeDeadlineSeconds"] == 3600
    pods = play.pods(count=3)
    assert [pod.environment["PET_NODE_RANK"] for pod in pods] == ["0", "1", "2"]
    assert {pod.environment["PET_MASTER_ADDR"].partition(".")[0] for pod in pods} == {pods[0].name}
    for pod in pods:
        spec, gpus = pod.manifest["spec"], {"nvidia.com/gpu": "2", "memory": "32Gi"}
        assert pod.manifest["metadata"]["labels"].items() >= {("team", "nlp"), ("sidecar.istio.io/inject", "false")}
        assert pod.container["image"] == EVERYTHING["image"]
        assert pod.container["resources"] == {
            "limits": gpus,
            "requests": gpus | {"cpu": "8", "ephemeral-storage": "200Gi"},
        }
        assert (spec["imagePullSecrets"], spec["serviceAccountName"]) == ([{"name": "pull"}], "kfp-rlhf")
        assert (spec["nodeSelector"], spec["tolerations"][0]["key"]) == ({"pool": "gpu"}, "gpu")
        assert spec["terminationGracePeriodSeconds"] == 90
        assert "--shutdown-timeout=90" in pod.command
        volumes = {volume.pop("name"): volume for volume in json.loads(json.dumps(spec["volumes"]))}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod.container["volumeMounts"]}
        assert mounted["/data"] == {"persistentVolumeClaim": {"claimName": "data"}}
        assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
        expected = {
            **{"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "HF_TOKEN": "token", "NCCL_DEBUG": "INFO"},
            **{"AWS_ENDPOINT_URL": "http://s3.example:9000", "PET_NPROC_PER_NODE": "2", "OMP_NUM_THREADS": "4"},
            **{"AWS_SESSION_TOKEN": "soon", "A": "$(kept)", "B": "$(kept)"},
        }
        assert pod.environment.items() >= expected.items()


@pytest.mark.parametrize("nodes", [1, 4])
def test_every_node_is_a_worker_that_the_operator_does_not_restart(nodes):
    found = {name: (role["replicas"], role["restartPolicy"]) for name, role in roles(nodes=nodes).items()}
    assert found == {"Worker": (nodes, "Never")}


def test_a_queue_a_priority_and_a_namespace_are_set():
    job = manifest(queue="team", priority_class="low", namespace="nlp")
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert job["metadata"]["namespace"] == "nlp"
    assert job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["priorityClassName"] == "low"


@pytest.mark.parametrize(("cpu", "threads"), [("8", "4"), ("4500m", "2"), (6.5, "3"), ("500m", "1")])
def test_the_processes_share_the_cores_that_the_pod_requests(cpu, threads):
    assert {"name": "OMP_NUM_THREADS", "value": threads} in container(cpu=cpu, nproc=2)["env"]


def test_the_name_follows_the_output_alone():
    def name(**values):
        return manifest(**values)["metadata"]["name"]

    assert name() == name(output="s3://bucket/out/", nodes=2) != name(output="s3://bucket/other")


def test_a_pod_patch_merges_by_name_and_null_removes():
    changes = {"name": "pytorch", "env": [{"name": "B", "value": "new"}], "securityContext": {"runAsNonRoot": None}}
    patched = container(env={"A": "kept", "B": "old"}, pod_patch={"spec": {"containers": [changes]}})
    assert patched["env"][-2:] == [{"name": "A", "value": "kept"}, {"name": "B", "value": "new"}]
    assert "runAsNonRoot" not in patched["securityContext"]
    assert patched["securityContext"]["allowPrivilegeEscalation"] is False
    assert container()["securityContext"]["runAsNonRoot"] is True


def test_a_pod_patch_that_misnames_the_container_is_refused():
    with pytest.raises(InputError, match="In a TrainJob the trainer's is called `node`"):
        manifest(launcher="trainjob", pod_patch={"spec": {"containers": [{"name": "pytorch", "tty": True}]}})


def test_a_dry_run_imports_neither_kubernetes_nor_torch():
    code = f"""
import sys
from kfp_rlhf.components.launch import Request, describe
describe(Request.parse("sft", {SFT}, "test"))
print(sorted({{"kubernetes", "torch", "kfp"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
