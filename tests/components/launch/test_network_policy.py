"""The API server and its garbage collector are real. No network plugin runs, so nothing here enforces a policy."""

from datetime import timedelta

import pytest
import yaml

from kfp_rlhf.components.launch import Request, describe, jobs, network_policy
from kfp_rlhf.components.launch.api import Api
from kfp_rlhf.pipelines.run import lost_steps
from kfp_rlhf.trainer.errors import InputError
from tests.cluster.client import ApiError, eventually
from tests.cluster.play import SFT

REMOTE = SFT | {"output": "s3://team/out", "launcher": "pytorchjob"}


class CrashError(Exception):
    pass


def policies(cluster):
    return {each["metadata"]["name"]: each for each in cluster.admin.list("NetworkPolicy")}


def owned_by(cluster, job):
    def is_its(policy):
        return [each["uid"] for each in policy["metadata"].get("ownerReferences", [])] == [job["metadata"]["uid"]]

    return eventually(lambda: list(filter(is_its, policies(cluster).values())), "the job to own a policy")


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod.manifest["metadata"]["labels"].items()


def crash(play, monkeypatch, where=(jobs.ClusterJobs, "_send"), **values):
    def die(*_):
        raise CrashError

    with monkeypatch.context() as patch:
        patch.setattr(*where, die)
        assert isinstance(play.launch(**values).exception(60), CrashError)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["pytorchjob", "trainjob"])
def test_each_job_has_a_policy_before_it_exists_which_admits_its_own_pods_and_goes_with_it(
    play, cluster, monkeypatch, launcher
):
    before, create = {}, Api.create

    def watch(api, resource, body, **options):
        if resource.plural.endswith("jobs"):
            before[body["metadata"]["name"]] = set(policies(cluster))
        return create(api, resource, body, **options)

    monkeypatch.setattr(Api, "create", watch)
    run = play.launch(launcher=launcher, nodes=2)
    first = play.running(count=2)
    first[1].exit(1)
    second = play.running(job=2, count=2)

    [policy] = owned_by(cluster, cluster.jobs[1])
    assert policy["metadata"]["name"] in before[cluster.jobs[1]["metadata"]["name"]]
    selector = policy["spec"]["podSelector"]
    assert policy["spec"] == {
        "podSelector": selector,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": selector}]}],
    }
    assert [selects(selector, pod) for pod in [*first, *second]] == [False, False, True, True]
    play.succeed(second)
    run.result(60)
    eventually(lambda: not policies(cluster), "the garbage collector")


@pytest.mark.slow
def test_without_the_right_to_create_a_policy_no_job_starts(play, cluster):
    rules = [
        each for each in cluster.admin.get("Role", "kfp-rlhf")["rules"] if "networkpolicies" not in each["resources"]
    ]
    cluster.admin.patch("Role", "kfp-rlhf", {"rules": rules})
    account = cluster.client_of("kfp-rlhf")

    def is_denied():
        try:
            account.list("NetworkPolicy")
        except ApiError:
            return True

    eventually(is_denied, "the Role to change")
    with pytest.raises(InputError, match=r"cannot create resource .networkpolicies.*Apply images/manifests"):
        play.launch().result(60)
    assert cluster.live_jobs() == []


@pytest.mark.slow
def test_a_job_that_is_refused_leaves_no_policy(play, cluster):
    with pytest.raises(InputError, match="Kubernetes refused"):
        play.launch(patch={"metadata": {"labels": {"team": "not a label"}}}).result(60)
    assert policies(cluster) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "where", [(jobs.ClusterJobs, "_send"), (network_policy.Policies, "bind")], ids=["before", "after"]
)
def test_a_policy_that_a_crash_left_goes_with_the_next_launchers_job(play, cluster, monkeypatch, where):
    crash(play, monkeypatch, where)
    [left] = policies(cluster).values()
    run = play.launch()
    pods = play.running()
    eventually(lambda: left["metadata"]["uid"] in str(owned_by(cluster, cluster.jobs[0])), "the job to own it")
    play.succeed(pods)
    run.result(60)
    eventually(lambda: not policies(cluster), "the garbage collector")


@pytest.mark.slow
def test_a_job_that_has_no_policy_gets_one_from_the_launcher_that_follows_it(play, cluster, monkeypatch):
    crash(play, monkeypatch, (network_policy.Policies, "bind"))
    [pod], [name] = play.running(), policies(cluster)
    cluster.admin.delete("NetworkPolicy", name)
    play.launch()
    [policy] = owned_by(cluster, cluster.jobs[0])
    assert selects(policy["spec"]["podSelector"], pod)


@pytest.mark.slow
def test_only_our_own_abandoned_policies_are_cleared(play, cluster, monkeypatch):
    theirs, _ = yaml.safe_load_all(describe(Request.parse("sft", REMOTE, "test")))
    cluster.admin.create(theirs)
    crash(play, monkeypatch, (network_policy.Policies, "bind"), output=str(play.folder / "running"))
    play.running()
    kept = set(policies(cluster))
    crash(play, monkeypatch, output=str(play.folder / "abandoned"))
    [abandoned] = set(policies(cluster)) - kept

    monkeypatch.setattr(network_policy, "ABANDONED_AFTER", timedelta(seconds=-60))
    run = play.launch()
    play.succeed(play.running(job=2))
    run.result(60)
    assert abandoned not in policies(cluster)
    eventually(lambda: set(policies(cluster)) == kept, "the garbage collector")


@pytest.mark.slow
def test_a_runs_last_step_deletes_the_policy_of_a_step_that_was_lost(play, cluster, monkeypatch):
    ours, other = cluster.step_pod(), cluster.step_pod()
    monkeypatch.setenv("KFP_POD_NAME", ours["KFP_POD_NAME"])
    crash(play, monkeypatch)
    for step, left in [(other, 1), (ours, 0)]:
        monkeypatch.setenv("KFP_POD_NAME", step["KFP_POD_NAME"])
        lost_steps.delete_jobs([])
        assert len(policies(cluster)) == left


@pytest.mark.parametrize(
    ("values", "kinds", "words"),
    [
        ({"placement": "ray", "nodes": 2}, ["NetworkPolicy", "PyTorchJob"], ""),
        ({"placement": "ray", "ray_address": "head:6379"}, ["PyTorchJob"], "The job gets no NetworkPolicy"),
        ({"nodes": 2, "pod_patch": {"spec": {"hostNetwork": True}}}, ["NetworkPolicy", "PyTorchJob"], "hostNetwork"),
    ],
)
def test_a_dry_run_shows_the_policy_and_says_when_the_pods_are_open(said, values, kinds, words):
    shown = describe(Request.parse("ppo", REMOTE | {"reward_model": "org/judge"} | values, "test"))
    assert [each["kind"] for each in yaml.safe_load_all(shown)] == kinds
    assert [words in line for line in said] == [True] * bool(words)
