"""Whole pipelines against a real API server and a real S3 server. The operator and Argo's controller are stand-ins."""

import json
import os

import pytest
import yaml

from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from tests import ranks
from tests.argo import Controller
from tests.cluster.client import ApiError
from tests.compiled import argo_template
from tests.stages import figures

pytestmark = pytest.mark.slow

AWKWARD = "<$(HOME) $$ {{x}} {{workflow.name}} {{$.pipeline_job_name}} \"a\" 'b' python3.11>= a"


@pytest.fixture
def options(cluster, s3):
    settings = cluster.s3_secret() | {"env": json.dumps({"GLOO_SOCKET_IFNAME": os.environ["GLOO_SOCKET_IFNAME"]})}
    overrides = [f"cluster.{name}={value}" for name, value in settings.items()]
    return ["--root", s3, *(f"--set={each}" for each in [*overrides, f"sft.added_tokens={json.dumps([AWKWARD])}"])]


def test_smoke_as_two_node_jobs_gives_the_metrics_of_two_local_processes(cluster, options, rlhf, tmp_path):
    sizes = ["--set=cluster.nodes=2", "--set=ppo.save_interval=3", "--set=ppo.keep_checkpoint=true"]
    result = rlhf("run", "smoke", *options, *sizes, "--launcher", "pytorchjob", "--json").json
    remote = {name: Artifact.open(stage["uri"]) for name, stage in result["stages"].items()}
    assert result["outcome"] == "promoted"
    assert [job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] for job in cluster.jobs] == [1, 2, 2, 2, 2, 2, 2]
    assert remote["sft"].manifest.settings["added_tokens"] == [AWKWARD]
    assert remote["moe"].manifest.image.startswith("kfp-rlhf-trainer:")
    assert "step-00000006/actor/rank-1.safetensors" in (remote["ppo"].location / "checkpoints").names()
    everything = json.dumps([cluster.jobs, [each.manifest.model_dump() for each in remote.values()]])
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in everything

    here = {artifact.uri: str(tmp_path / name) for name, artifact in remote.items() if name != "prepare"}
    cases = {}
    for name in list(remote)[1:]:
        settings = {k: here.get(v, v) if isinstance(v, str) else v for k, v in remote[name].manifest.settings.items()}
        cases[name] = (remote[name].manifest.stage, {k: v for k, v in settings.items() if k != "output"})
    ranks.launch(tmp_path, 2, cases, flags=["--real-chunks"])  # As in the jobs, so that both sides round alike.
    for name in cases:
        ours, theirs = (
            figures(each.metrics | {"critic_from": None}) for each in (remote[name], Artifact.open(tmp_path / name))
        )
        assert ours == pytest.approx(theirs, abs=1e-7)


def test_the_argo_templates_commands_run_in_its_order(cluster, options, rlhf, s3, tmp_path):
    assert (
        rlhf("compile", "smoke", *options, "--set=moe=false", "--target=argo", "--output", tmp_path / "a.yaml").code
        == 0
    )
    spec = cluster.admin.create(yaml.safe_load((tmp_path / "a.yaml").read_text()))["spec"]
    first, second = (
        Controller(
            cluster.admin.create({"kind": "Workflow", "metadata": {"name": name}, "spec": spec}),
            tmp_path / name,
            cluster,
        )
        for name in ("first", "second")
    )
    assert first.run() == "promoted"
    assert first.succeeded == [
        "start",
        "prepare",
        "sft",
        "reward",
        "reward-gate",
        "ppo",
        "evaluate",
        "promote",
        "finish",
    ]
    assert {job["metadata"]["ownerReferences"][0]["name"] for job in cluster.jobs} == {"first"}
    assert Artifact.open(first.scope["tasks.sft.outputs.parameters.Output"]).manifest.settings["added_tokens"] == [
        AWKWARD
    ]
    assert (
        json.loads(locate(s3).read("registry/production.json"))["artifact"]
        == first.scope["tasks.ppo.outputs.parameters.Output"]
    )
    assert (second.run(), second.succeeded, len(cluster.jobs)) == ("unchanged", ["start", "finish"], 5)


def test_the_cron_workflow_passes_the_api_server_and_its_pods_are_restricted(cluster, options, rlhf, assets, tmp_path):
    assert (
        rlhf("schedule", "smoke", *options, "--cron=0 3 * * 7", "--target=argo", "--output", tmp_path / "a.yaml").code
        == 0
    )
    cron = yaml.safe_load((tmp_path / "a.yaml").read_text())
    spec = cluster.admin.create(cron)["spec"]
    assert (spec["schedules"], spec["concurrencyPolicy"], spec["timezone"]) == (["0 3 * * 0"], "Forbid", "UTC")
    assert "startingDeadlineSeconds" not in spec

    workflow = spec["workflowSpec"]
    container = argo_template(workflow, "ppo")["container"] | {"name": "main", "image": "launcher"}
    pod = {"containers": [container], "securityContext": workflow["securityContext"]}
    assert cluster.admin.create({"kind": "Pod", "metadata": {"name": "step"}, "spec": pod})["metadata"]["uid"]
    with pytest.raises(ApiError, match="unknown field"):
        cluster.admin.create(cron | {"metadata": {"name": "typo"}, "spec": cron["spec"] | {"schedule": "0 3 * * 0"}})


def test_check_looks_at_the_cluster_when_asked(cluster, options, rlhf, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of()))
    assert rlhf("check", "smoke", *options, "--cluster").out.endswith("the permissions and the Secrets.\n")
    code, _, err = rlhf("check", "smoke", *options, "--cluster", "--set=ppo.hub_secret=absent")
    assert (code, err.count("There is no secret absent")) == (2, 1)
