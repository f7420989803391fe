import dataclasses

import pytest

from kfp_rlhf.components.launch import Request, manifest
from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.checks import check_cluster
from kfp_rlhf.trainer.errors import InputError
from tests.cluster.client import eventually
from tests.cluster.fixtures import runtime
from tests.cluster.play import SFT

pytestmark = pytest.mark.slow
CLAIM = {"mountPath": "/data", "persistentVolumeClaim": {"claimName": "data"}}


def check(step_volumes=(), **values):
    values = SFT | {"output": "s3://team/out", "launcher": "pytorchjob"} | values
    return check_cluster(Request.parse("sft", values, "test"), step_volumes)


@pytest.fixture
def as_admin(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of()))


@pytest.fixture
def uninstall(monkeypatch):
    def uninstall(launcher):
        kind = manifest.KINDS[launcher]
        unserved = Resource(f"{kind.resource.group}/v9", kind.resource.plural)
        monkeypatch.setitem(manifest.KINDS, launcher, dataclasses.replace(kind, resource=unserved))

    return uninstall


@pytest.mark.parametrize("launcher", ["pytorchjob", "trainjob"])
def test_the_shipped_role_passes_and_says_what_it_may_not_look_at(cluster, said, launcher):
    assert check(launcher=launcher, s3_secret="s3") == []
    assert "Not checked, for lack of the right to read it: the secret s3." in said
    assert "Not checked, for lack of the right to create it: the job's pod." in said


@pytest.mark.parametrize("account", ["pipeline-runner", "default-editor"])
def test_the_manifests_serve_kfps_own_accounts_and_each_missing_permission_is_named(cluster, as_admin, account):
    cluster.admin.create({"kind": "ServiceAccount", "metadata": {"name": account}})
    assert check() == []
    cluster.admin.patch("RoleBinding", "kfp-rlhf", {"subjects": [{"kind": "ServiceAccount", "name": "kfp-rlhf"}]})
    assert eventually(check, "the binding to end") == [
        f"The service account {account} may not create pytorchjobs, list pytorchjobs, delete pytorchjobs, get pods, "
        "list pods, get pods/log, list events, get workflows, create networkpolicies, list networkpolicies, "
        f"patch networkpolicies, delete networkpolicies in the namespace {cluster.namespace}. "
        "Apply images/manifests there."
    ]


@pytest.mark.parametrize("launcher", ["pytorchjob", "trainjob"])
@pytest.mark.parametrize(
    ("pod", "refusal"),
    [
        ({"nodeSelecter": {"pool": "gpu"}}, "unknown field"),
        ({"hostPID": True}, "violates PodSecurity"),
        ({"priorityClassName": "absent"}, "no PriorityClass with name absent"),
    ],
)
def test_a_dry_run_finds_what_the_server_would_refuse_and_creates_nothing(
    cluster, as_admin, assets, launcher, pod, refusal
):
    [problem] = check(launcher=launcher, pod_patch={"spec": pod})
    assert problem.startswith("Kubernetes would refuse")
    assert refusal in problem
    assert [*cluster.live_jobs(), *cluster.admin.list("Pod"), *cluster.admin.list("TrainingRuntime")] == []
    assert cluster.admin.list("NetworkPolicy") == []


def test_missing_secrets_keys_claims_and_accounts_are_named(cluster, as_admin):
    cluster.secret("s3", {"AWS_ACCESS_KEY_ID": "id"})
    cluster.secret("hub", {"HF_TOKEN": "token"})
    where = f"in the namespace {cluster.namespace}. Create it, or name another."
    assert check(
        s3_secret="s3", hub_secret="hub", image_pull_secrets="pull", service_account="cloud", volumes=[CLAIM]
    ) == [
        f"There is no serviceaccount cloud {where}",
        f"There is no persistentvolumeclaim data {where}",
        f"There is no secret pull {where}",
        "The secret s3 has no key AWS_SECRET_ACCESS_KEY. Add it.",
    ]


def test_the_key_that_a_variable_comes_from_must_be_there(cluster, as_admin):
    cluster.secret("proxy", {"url": "any"})
    env = {"HTTP_PROXY": {"secret": "proxy", "key": "url"}, "HTTPS_PROXY": {"secret": "proxy", "key": "other"}}
    assert check(env=env) == ["The secret proxy has no key other. Add it."]


def test_a_claim_for_one_node_is_pointed_out_when_several_pods_mount_it(cluster, as_admin, said):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    cluster.admin.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": spec})
    assert (check(volumes=[CLAIM]), said) == ([], [])
    check([CLAIM], volumes=[CLAIM])
    assert "serves one node at a time, and a step and its job mount it" in said[0]


def test_a_missing_runtime_is_named(cluster, as_admin):
    cluster.admin.create(runtime("TrainingRuntime", "ours"))
    assert check(launcher="trainjob") == check(launcher="trainjob", runtime="TrainingRuntime/ours") == []
    assert check(launcher="trainjob", runtime="ours") == [
        "There is no clustertrainingruntime ours in the cluster. Create it, or name another."
    ]


@pytest.mark.parametrize(("launcher", "missing"), [("pytorchjob", "PyTorchJob"), ("auto", "PyTorchJob or TrainJob")])
def test_a_missing_crd_is_named_by_the_check_and_by_the_launcher(play, as_admin, uninstall, launcher, missing):
    uninstall("pytorchjob")
    uninstall("trainjob")
    (problem,) = check(launcher=launcher)
    assert problem.startswith(f"The cluster has no {missing} CRD. Install")
    with pytest.raises(InputError, match=problem):
        play.launch(launcher=launcher).result(60)


@pytest.mark.parametrize(
    ("absent", "kind", "name"), [([], "PyTorchJob", "node"), (["pytorchjob"], "TrainJob", "pytorch")]
)
def test_auto_takes_the_job_that_the_cluster_has_and_either_name_for_its_container(
    play, cluster, uninstall, absent, kind, name
):
    for launcher in absent:
        uninstall(launcher)
    play.launch(launcher="auto", pod_patch={"spec": {"containers": [{"name": name, "image": "patched"}]}})
    assert (play.pods()[0].container["image"], cluster.jobs[0]["kind"]) == ("patched", kind)


def test_no_kubeconfig_is_a_problem_only_for_a_cluster_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    assert check(launcher="local") == []
    assert "Set KUBECONFIG" in check()[0]
