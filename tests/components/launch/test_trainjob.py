"""A TrainJob for each release of Trainer. The outlines of 2.1 and 2.2 list the fields of their CRDs."""

import pytest

from kfp_rlhf.components.launch import Request, discovery, manifest, trainjob
from kfp_rlhf.components.launch.api import Api
from tests.cluster.play import SFT

POD = [
    "affinity",
    "imagePullSecrets",
    "initContainers",
    "nodeSelector",
    "schedulingGates",
    "serviceAccountName",
    "tolerations",
    "volumes",
]


def outline(path, pod, container, job=()):
    schema = {"properties": dict.fromkeys(pod) | {"containers": {"items": {"properties": dict.fromkeys(container)}}}}
    for name in reversed(["spec", *path.split()]):
        schema = {"properties": {name: schema}}
    schema["properties"]["spec"]["properties"] |= dict.fromkeys(job)
    return schema


V2_1 = outline("podTemplateOverrides spec", POD, ["name", "env", "volumeMounts"])
V2_2 = outline(
    "runtimePatches trainingRuntimeSpec template spec replicatedJobs template spec template spec",
    [*POD, "securityContext"],
    ["name", "env", "volumeMounts", "securityContext"],
    job=["activeDeadlineSeconds"],
)


def build(schema, **values):
    values = SFT | {"output": "s3://team/out", "launcher": "trainjob"} | values
    return manifest.build(Request.parse("sft", values, "test"), schema=schema)


def pod_of(job_set):
    return job_set["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


def test_on_2_1_a_runtime_of_ours_holds_what_an_override_cannot():
    job, runtime, _ = build(V2_1, deadline=60, grace_period=90, node_selector={"pool": "gpu"})
    assert job["spec"].keys() == {"runtimeRef", "trainer", "podTemplateOverrides"}
    assert job["spec"]["runtimeRef"] == {"kind": "TrainingRuntime", "name": runtime["metadata"]["name"]}
    [override], own = job["spec"]["podTemplateOverrides"], pod_of(runtime["spec"])
    assert (override["targetJobs"], override["spec"].keys()) == (
        [{"name": "node"}],
        {"containers", "volumes", "nodeSelector"},
    )
    assert override["spec"]["containers"][0].keys() == {"name", "volumeMounts"}
    assert (own["terminationGracePeriodSeconds"], own["containers"][0]["securityContext"]["runAsNonRoot"]) == (90, True)


def test_jobs_share_a_runtime_until_its_content_differs():
    assert build(V2_1).runtime == build(V2_1, nodes=4, image="other", output="s3://team/other").runtime
    assert build(V2_1).runtime["metadata"] != build(V2_1, grace_period=90).runtime["metadata"]


def test_on_2_1_a_runtime_that_the_user_names_is_kept():
    job, runtime, _ = build(V2_1, runtime="ours")
    assert (job["spec"]["runtimeRef"]["name"], runtime) == ("ours", None)
    assert "securityContext" not in str(job)


def test_on_2_2_the_stock_runtime_serves_unless_the_grace_period_is_changed():
    job, runtime, _ = build(V2_2, deadline=60)
    assert (job["spec"]["runtimeRef"]["name"], runtime, job["spec"]["activeDeadlineSeconds"]) == (
        "torch-distributed",
        None,
        60,
    )
    longer = build(V2_2, grace_period=90)
    assert "terminationGracePeriodSeconds" not in str([job, longer.job])
    assert pod_of(longer.runtime["spec"])["terminationGracePeriodSeconds"] == 90


@pytest.mark.slow
def test_the_fields_that_are_assumed_with_no_cluster_are_those_of_2_3s_crd(cluster, assets):
    schema = discovery.schema_of(Api(), trainjob.TRAINJOB)
    read, assumed = trainjob._Fields.of(schema), trainjob._Fields()
    assert "trainer" in read.job
    assert (set(read.pod), set(read.container) - {"env"}) == (set(assumed.pod), set(assumed.container))


@pytest.mark.slow
def test_the_launcher_creates_the_runtime_under_the_shipped_role_and_finds_it_again(play, cluster):
    run = play.launch(launcher="trainjob", pod_patch={"spec": {"enableServiceLinks": False}})
    [first] = play.running()
    first.exit(137)
    play.succeed(second := play.running(job=2))
    run.result(60)
    assert [pod.manifest["spec"]["enableServiceLinks"] for pod in (first, *second)] == [False, False]
    assert len(cluster.admin.list("TrainingRuntime")) == 1
