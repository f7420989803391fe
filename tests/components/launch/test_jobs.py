"""One job an output, and who may end it."""

import signal
import time

import pytest

from kfp_rlhf.components.launch import jobs
from kfp_rlhf.trainer.errors import InputError, RlhfError
from tests.cluster.client import eventually
from tests.cluster.fixtures import UPSTREAM, Cluster
from tests.cluster.play import failure

pytestmark = pytest.mark.slow


@pytest.fixture
def in_step(cluster, monkeypatch):
    """Puts this process in a step of a new Workflow, and gives the Workflow."""

    def enter(name="run"):
        workflow = cluster.workflow(name)
        monkeypatch.setenv("KFP_POD_NAME", cluster.step_pod(workflow)["KFP_POD_NAME"])
        return workflow

    return enter


def test_a_stage_whose_output_exists_starts_no_job_and_needs_no_cluster(play, cluster, monkeypatch):
    first = play.launch()
    play.succeed(play.running())
    first.result(60)
    monkeypatch.setenv("KUBECONFIG", str(play.folder / "absent"))
    assert play.launch().result(60).reused
    assert len(cluster.jobs) == 1


def test_losing_the_steps_pod_leaves_the_job_for_the_next_one_with_its_count_of_restarts(play, cluster, in_step, said):
    workflow = in_step()
    lost = play.launch_process(cluster.step_pod(workflow), max_restarts=1)
    play.running()[0].exit(1)
    (pod,) = play.running(job=2)
    lost.terminate()
    assert lost.wait(60) == 128 + signal.SIGTERM
    assert len(cluster.live_jobs()) == 1

    again = play.launch(max_restarts=1)
    said.wait_for("started earlier")
    pod.exit(1)
    assert "max_restarts is 1" in str(again.exception(60))
    assert len(cluster.jobs) == 2


def test_a_failure_while_the_launcher_was_away_still_gives_its_reason(play, cluster):
    lost = play.launch_process()
    (pod,) = play.running()
    lost.kill()
    pod.exit(1, failure(2, "Row 3 has no reply."))
    eventually(lambda: "status" in cluster.live_jobs()[0], "the job to fail")
    with pytest.raises(InputError, match="Row 3 has no reply"):
        play.launch().result(60)
    assert cluster.live_jobs() == []


def test_sigterm_in_a_terminating_workflow_deletes_the_job(play, cluster):
    step = play.launch_process(cluster.step_pod(cluster.workflow("run")))
    play.running()
    step.send_signal(signal.SIGSTOP)  # So that the signal reaches it before it has looked at the Workflow.
    cluster.admin.patch("Workflow", "run", {"spec": {"activeDeadlineSeconds": 0}})
    step.terminate()
    step.send_signal(signal.SIGCONT)

    assert step.wait(60) == 128 + signal.SIGTERM
    assert cluster.live_jobs() == []
    eventually(lambda: cluster.pods[0].terminating, "the job's pod to be stopped")


@pytest.mark.parametrize(
    "change",
    [
        {"spec": {"activeDeadlineSeconds": 0}},
        {"spec": {"shutdown": "Terminate"}},
        {"spec": {"activeDeadlineSeconds": 60}, "status": {"startedAt": "2020-01-01T00:00:00Z"}},
    ],
    ids=["kfp", "argo", "deadline"],
)
def test_a_cancelled_workflow_is_noticed_without_a_signal(play, cluster, in_step, change):
    in_step("run")
    run = play.launch()
    play.running()
    cluster.admin.patch("Workflow", "run", change)
    assert str(run.exception(60)) == "The run was cancelled."
    assert cluster.live_jobs() == []


def test_the_workflow_owns_the_job_so_it_goes_with_the_workflow_and_not_with_the_steps_pod(play, cluster):
    workflow = cluster.workflow("run")
    step = cluster.step_pod(workflow)
    launcher = play.launch_process(step)
    play.running()
    launcher.kill()
    cluster.admin.delete("Pod", step["KFP_POD_NAME"])
    (job,) = cluster.live_jobs()
    assert [owner["uid"] for owner in job["metadata"]["ownerReferences"]] == [workflow["metadata"]["uid"]]

    cluster.admin.delete("Workflow", "run")
    eventually(lambda: not cluster.live_jobs(), "the garbage collector")


def test_a_job_in_another_namespace_has_no_owner_that_would_get_it_collected(play, cluster, monkeypatch):
    home = Cluster(cluster.admin, play.folder)
    monkeypatch.setenv("KFP_POD_NAME", home.step_pod()["KFP_POD_NAME"])
    monkeypatch.setenv("KUBECONFIG", str(home.kubeconfig_of()))
    play.launch(namespace=cluster.namespace)
    play.pods()
    assert "ownerReferences" not in cluster.jobs[0]["metadata"]


def test_ctrl_c_deletes_the_job(play, cluster):
    command = play.launch_process()
    play.running()
    command.send_signal(signal.SIGINT)
    assert "Deleted PyTorchJob" in command.communicate(timeout=60)[1]
    assert cluster.live_jobs() == []


def test_a_second_run_follows_the_firsts_job_and_its_cancellation_leaves_that_alone(play, cluster, in_step, said):
    in_step("first")
    first = play.launch()
    pods = play.running()
    in_step("second")
    second = play.launch()
    said.wait_for("started by another run")
    cluster.admin.patch("Workflow", "second", {"spec": {"shutdown": "Stop"}})
    assert "cancelled" in str(second.exception(60))

    time.sleep(0.3)
    play.succeed(pods)
    assert not first.result(60).reused
    assert len(cluster.jobs) == 1


def test_a_second_run_does_the_work_when_the_first_is_cancelled(play, cluster, in_step, said):
    in_step("first")
    play.launch()
    play.running()
    in_step("second")
    second = play.launch()
    said.wait_for("started by another run")
    cluster.admin.patch("Workflow", "first", {"spec": {"shutdown": "Terminate"}})
    play.succeed(pods := play.running(job=2))
    assert second.result(60).artifact.metrics == {"by": pods[0].name}


def test_a_second_run_that_tires_of_waiting_does_not_delete_the_firsts_job(play, cluster, in_step, monkeypatch):
    monkeypatch.setattr(jobs, "CLEARING_SECONDS", 0.2)
    in_step("first")
    play.launch()
    play.pods()
    in_step("second")
    with pytest.raises(RlhfError, match="The job is another run's"):
        play.launch(start_timeout=1).result(60)
    assert len(cluster.live_jobs()) == 1


def test_a_launcher_does_not_delete_a_later_job_that_has_the_name_of_its_own(play, cluster):
    away = play.launch_process()
    play.running()
    away.send_signal(signal.SIGSTOP)
    [job] = cluster.live_jobs()
    cluster.admin.delete("PyTorchJob", job["metadata"]["name"])
    later = cluster.admin.create(job | {"metadata": {"name": job["metadata"]["name"]}})
    away.send_signal(signal.SIGCONT)
    assert "was deleted" in away.communicate(timeout=60)[1]
    assert [each["metadata"]["uid"] for each in cluster.live_jobs()] == [later["metadata"]["uid"]]


def test_other_settings_may_not_write_to_an_output_that_a_job_is_writing(play, cluster):
    play.launch()
    play.running()
    with pytest.raises(InputError, match="with other settings or inputs"):
        play.launch(lr=0.5).result(60)
    assert len(cluster.live_jobs()) == 1


@pytest.mark.skipif(not UPSTREAM.is_dir(), reason="only the upstream CRDs know their fields")
def test_a_misspelt_field_in_a_patch_is_refused_and_not_dropped(play, cluster):
    with pytest.raises(InputError, match=r"unknown field.*nodeSelecter"):
        play.launch(pod_patch={"spec": {"nodeSelecter": {"a": "b"}}}).result(60)
    assert cluster.live_jobs() == []
