"""What becomes of a run's job and of its step's pod when Kubernetes takes the pod away."""

import json
import os
import subprocess
import sys

import pytest

from kfp_rlhf.pipelines.run import lost_steps
from kfp_rlhf.trainer.store.location import locate
from tests.cluster.client import eventually

pytestmark = pytest.mark.slow

_STEP = """
import sys
from types import SimpleNamespace
from kfp_rlhf.components.container import call_from_kfp, run_component
name, root, settings = sys.argv[1:]
if name == "finish":
    pages = dict.fromkeys(["summary", "report"], SimpleNamespace(path="/dev/null"))
    inputs = {"root": root, "run_id": "run", "name": "recipe", "settings": "{}"}
    call_from_kfp("kfp_rlhf.pipelines.run.components:finish_step", inputs | pages)
else:
    run_component("sft", root, settings)
"""


@pytest.fixture
def step(play):
    started = []

    def start(name, pod, root=play.values["output"], **variables):
        settings = json.dumps({key: value for key, value in play.values.items() if key != "output"})
        command = [sys.executable, "-c", _STEP, name, root, settings]
        started.append(subprocess.Popen(command, env=os.environ | pod | variables))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_under_kfp_a_run_has_its_pods_retried_when_they_are_evicted_and_leaves_its_graphs_alone(
    cluster, monkeypatch, said
):
    templates = [
        {"name": "root", "dag": {"tasks": [{"name": "a", "template": "step"}]}},
        {"name": "step", "container": {"image": "any"}},
    ]
    workflow = cluster.admin.create({"kind": "Workflow", "metadata": {"name": "run"}, "spec": {"templates": templates}})
    monkeypatch.setenv("KFP_POD_NAME", cluster.step_pod(workflow)["KFP_POD_NAME"])
    lost_steps.have_kfp_retry()
    assert "workflowDefaults have no retryStrategy" in said[0]

    defaults = {"retryStrategy": {"limit": "2", "retryPolicy": "OnError"}}  # Argo's controller writes them in.
    cluster.admin.patch("Workflow", "run", {"spec": {"templateDefaults": defaults}})
    lost_steps.have_kfp_retry()
    assert "An evicted step will fail this run" in said[1], "The shipped Role may not patch. KFP's own may."

    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of()))
    lost_steps.have_kfp_retry()
    graph, step = cluster.admin.get("Workflow", "run")["spec"]["templates"]
    assert (graph, step["retryStrategy"]["retryPolicy"]) == (templates[0], "Always")


def test_a_step_finds_its_aws_variables_under_the_names_that_kfp_gave_them(s3, step, cluster):
    ours = {name: os.environ[name] for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    variables = {f"RLHF_STEP_{name}": value for name, value in ours.items()} | {"AWS_SECRET_ACCESS_KEY": "KFP's"}
    assert step("finish", cluster.step_pod(), root=s3, **variables).wait(60) == 0
    assert locate(s3).read("runs/run/result.json")


@pytest.mark.parametrize(("variables", "code"), [({}, 0), ({"KFP_POD_UID": "any"}, 1)], ids=["argo", "kfp"])
def test_the_last_step_deletes_its_runs_job_and_under_kfp_fails_with_the_run(play, cluster, step, variables, code):
    """KFP's Retry would not repeat a last step that had succeeded."""
    workflow = cluster.workflow()
    lost = step("sft", cluster.step_pod(workflow))
    play.running()
    lost.kill()

    assert step("finish", cluster.step_pod(), **variables).wait(60) == code
    assert len(cluster.live_jobs()) == 1, "It is another run's."
    assert step("finish", cluster.step_pod(workflow), **variables).wait(60) == code
    assert eventually(lambda: not cluster.live_jobs(), "the job to go", seconds=5)
