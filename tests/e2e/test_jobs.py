"""One stage as a job of each kind. The launcher has only the shipped Role."""

import json
import re

import pytest

from kfp_rlhf.components import run_stage
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from tests.e2e.kube import JOBS, until

SFT = {"model": "builtin://tiny-llama", "data": "builtin://smoke/instructions.jsonl", "precision": "fp32"}


@pytest.fixture(params=JOBS)
def launcher(request, namespace):
    namespace.require(JOBS[request.param], f"an operator for a {request.param}")
    return request.param


@pytest.fixture
def sft(team, launcher):
    kubeconfig = team.namespace.kubeconfig_of("kfp-rlhf", team.folder / "kubeconfig")

    def start(**settings):
        settings = SFT | team.placement | {"launcher": launcher, "output": f"{team.root}/sft"} | settings
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
        return team.rlhf(
            "sft", *(f"--{name.replace('_', '-')}={text}" for name, text in texts.items()), kubeconfig=kubeconfig
        )

    return start


def losses(artifact):
    return [json.loads(line)["loss"] for line in artifact.read("steps.jsonl").splitlines()]


def test_two_nodes_give_the_losses_of_one_local_process(team, sft):
    command = sft(nodes=2, max_steps=6, save_interval=6, keep_checkpoint=True)
    alone = run_stage("sft", **SFT, max_steps=6, output=team.folder / "alone")
    command.output()

    made = Artifact.open(f"{team.root}/sft")
    assert losses(made) == pytest.approx(losses(alone), abs=1e-4)
    assert any(name.endswith("rank-1.safetensors") for name in (made.location / "checkpoints").names())
    assert team.leaves_nothing()


def test_a_deleted_worker_costs_a_restart_and_no_step(team, sft):
    command = sft(nodes=2, max_steps=400, batch_size=4, save_interval=10)
    checkpoints = locate(team.root) / "sft" / "checkpoints"
    until(lambda: any(name.endswith("manifest.json") for name in checkpoints.names()), "a checkpoint")
    second = max(pod["metadata"]["name"] for pod in team.pods())
    team.namespace.kubectl("delete", "pod", second, "--wait=false")
    command.output()

    assert f"Pod {second} was lost" in command.err
    assert re.findall(r"Restart \d", command.err) == ["Restart 1"]
    assert 10 <= int(re.search(r"Resuming after step (\d+)", command.err)[1]) < 400
    assert len(losses(Artifact.open(f"{team.root}/sft"))) == 400
    assert team.leaves_nothing()


def test_a_policy_selects_the_operators_pods_from_their_start_and_goes_with_the_job(team, sft):
    command = sft(nodes=2, max_steps=6)
    pods = until(lambda: len(found := team.pods()) == 2 and found, "both pods")
    [policy] = until(lambda: [each for each in team.policies() if "ownerReferences" in each["metadata"]], "an owner")
    [job] = team.jobs()
    assert [owner["uid"] for owner in policy["metadata"]["ownerReferences"]] == [job["metadata"]["uid"]]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]
    for pod in pods:
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert policy["metadata"]["creationTimestamp"] <= pod["metadata"]["creationTimestamp"]
    command.output()
    assert team.leaves_nothing()


def test_an_image_that_cannot_be_pulled_is_named(team, sft):
    command = sft(image="registry.invalid/trainer:absent", start_timeout=30)
    assert command.wait() == 1
    assert re.search(
        r"did not start in 30 s\. Pod \S+ cannot start \(\w*Pull.*registry.invalid/trainer:absent", command.err
    )
    assert team.leaves_nothing()


def test_a_job_that_asked_for_a_gpu_does_not_train_without_one(team, sft, launcher):
    # The pod asks the scheduler for none, so that this runs on any cluster.
    name = {"pytorchjob": "pytorch", "trainjob": "node"}[launcher]
    patch = team.placement["pod_patch"] | {"spec": {"containers": [{"name": name, "resources": None}]}}
    command = sft(gpus=1, pod_patch=patch, env={"CUDA_VISIBLE_DEVICES": "-1"}, max_restarts=0)
    assert command.wait() == 1
    assert "gpus is 1, but CUDA does not start" in command.err
    assert Artifact.at(f"{team.root}/sft") is None


def test_check_sends_the_job_to_the_server(team, launcher):
    def check(**cluster):
        recipe = team.recipe(
            {"model": SFT["model"], "sft": {"data": SFT["data"]}}, launcher=launcher, nodes=2, **cluster
        )
        return team.rlhf("check", *recipe, "--cluster", f"--set=cluster.namespace={team.namespace.name}")

    assert "refused nothing in the dry runs" in check().output()
    misspelt = check(pod_patch={"spec": {"nodeSelecter": {"pool": "gpu"}}})
    assert (misspelt.wait(), "nodeSelecter" in misspelt.err) == (2, True)
    assert team.leaves_nothing()
