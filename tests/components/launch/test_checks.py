import dataclasses

import pytest

from kfp_rlhf.components.launch import LaunchSettings, manifest
from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.checks import check_cluster
from kfp_rlhf.trainer.errors import InputError
from tests.cluster.fixtures import runtime

pytestmark = pytest.mark.slow


def check(account=None, **values):
    return check_cluster(LaunchSettings.parse({"launcher": "pytorchjob", **values}, "test"), account)


@pytest.fixture
def as_admin(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of()))


@pytest.mark.parametrize("launcher", ["pytorchjob", "trainjob"])
def test_the_shipped_role_passes_and_says_what_it_may_not_look_at(cluster, said, launcher):
    assert check(launcher=launcher, s3_secret="s3") == []
    assert "Not checked, for lack of the right to read it: the secret s3." in said


def test_each_missing_permission_is_named(cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of("default")))
    assert [problem.partition(" in the namespace")[0] for problem in check()] == [
        "You may not create, list, delete pytorchjobs",
        "You may not list pods",
        "You may not get pods/log",
        "You may not list events",
    ]


def test_the_permissions_of_the_steps_account_can_be_asked_for(as_admin):
    assert check("kfp-rlhf") == []
    assert any("The service account default may not get workflows" in problem for problem in check("default"))


def test_missing_secrets_keys_and_accounts_are_named(cluster, as_admin):
    cluster.secret("s3", {"AWS_ACCESS_KEY_ID": "id"})
    cluster.secret("hub", {"HF_TOKEN": "token"})
    where = f"in the namespace {cluster.namespace}. Create it, or name another."
    assert check(s3_secret="s3", hub_secret="hub", image_pull_secrets="pull", service_account="cloud") == [
        f"There is no serviceaccount cloud {where}",
        f"There is no secret pull {where}",
        "The secret s3 has no key AWS_SECRET_ACCESS_KEY. Add it.",
    ]


def test_a_missing_runtime_is_named(cluster, as_admin):
    cluster.admin.create(runtime("TrainingRuntime", "ours"))
    assert check(launcher="trainjob") == check(launcher="trainjob", runtime="TrainingRuntime/ours") == []
    assert check(launcher="trainjob", runtime="ours") == [
        "There is no clustertrainingruntime ours in the cluster. Create it, or name another."
    ]


def test_a_missing_crd_is_named_by_the_check_and_by_the_launcher(play, as_admin, monkeypatch):
    unserved = dataclasses.replace(manifest.KINDS["pytorchjob"], resource=Resource("kubeflow.org/v9", "pytorchjobs"))
    monkeypatch.setitem(manifest.KINDS, "pytorchjob", unserved)
    (problem,) = check()
    assert problem.startswith("The cluster has no PyTorchJob CRD. Install")
    with pytest.raises(InputError, match=problem):
        play.launch().result(60)


def test_no_kubeconfig_is_a_problem_only_for_a_cluster_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    assert check(launcher="local") == []
    assert "Set KUBECONFIG" in check()[0]
