"""What the launcher makes of each fate of a job's pods."""

import re
import time

import pytest

from kfp_rlhf.components.launch import follow
from kfp_rlhf.trainer.errors import InputError, RlhfError
from tests.cluster.client import eventually
from tests.cluster.kubelet import now
from tests.cluster.play import failure

pytestmark = pytest.mark.slow
both_kinds = pytest.mark.parametrize("launcher", ["pytorchjob", "trainjob"])


def error_of(launcher, kind=RlhfError):
    error = launcher.exception(60)
    assert type(error) is kind, error
    return str(error)


@both_kinds
def test_the_leaders_log_is_shown_as_it_grows_each_line_once(play, cluster, said, launcher):
    run = play.launch(launcher=launcher, nodes=2)
    leader, worker = play.running(count=2)
    worker.print("from the worker")
    leader.print("12:00:00 first", "again", "again")
    said.wait_for("first")
    leader.print("last")
    play.succeed([leader, worker])

    assert run.result(60).artifact.metrics == {"by": leader.name}
    assert [line for line in said if line in ("first", "again", "last", "from the worker")] == [
        *("first", "again", "again", "last")
    ]
    assert cluster.live_jobs() == []


def test_a_command_shows_the_log_on_standard_error_with_one_time_on_each_line(play):
    process = play.launch_process()
    (leader,) = play.running()
    leader.print("12:00:00 a line")
    play.succeed([leader])
    assert re.search(r"^\d\d:\d\d:\d\d a line$", process.communicate(timeout=60)[1], re.MULTILINE)
    assert process.returncode == 0


@both_kinds
def test_a_failure_shows_the_causes_pod_and_last_lines_not_its_peers(play, cluster, launcher):
    run = play.launch(launcher=launcher, nodes=2, max_restarts=0)
    leader, worker = play.running(count=2)
    worker.print(*(f"line {number}." for number in range(100)))
    worker.exit(1, failure(1, "ValueError: the real cause"))
    leader.exit(1, failure(1, "RuntimeError: Connection closed by peer"))

    error = error_of(run)
    assert f"Pod {worker.name} failed: ValueError: the real cause." in error
    assert "line 99." in error
    assert "line 50." not in error
    assert cluster.live_jobs() == []


def test_a_pod_that_ran_out_of_memory_is_named_as_such(play):
    run = play.launch(max_restarts=0)
    play.running()[0].exit(137, reason="OOMKilled")
    assert "ran out of memory (OOMKilled). Raise memory" in error_of(run)


def test_bad_input_reported_after_a_peers_failure_is_not_retried(play, cluster):
    run = play.launch(launcher="trainjob", nodes=2)
    leader, worker = play.running(count=2)
    leader.exit(1, failure(1, "RuntimeError: lost a peer"))
    time.sleep(0.2)
    worker.exit(1, failure(2, "Row 3 has no reply."))
    assert error_of(run, InputError) == f"Row 3 has no reply. (In pod {worker.name}.)"
    assert len(cluster.jobs) == 1


@both_kinds
def test_a_lost_pod_restarts_the_whole_job_a_bounded_number_of_times(play, cluster, said, launcher):
    run = play.launch(launcher=launcher, nodes=2, max_restarts=1)
    first = play.running(count=2)
    said.wait_for("is running")
    cluster.admin.delete("Pod", first[1].name, gracePeriodSeconds=0)
    second = play.running(job=2, count=2)
    second[0].lingers = True
    second[0].preempt()

    assert f"Pod {second[0].name} was lost (PreemptionByScheduler" in error_of(run)
    assert any(f"Pod {first[1].name} was lost (it was deleted)" in line for line in said)
    assert len(cluster.jobs) == 2
    assert cluster.live_jobs() == []


def test_a_deleted_worker_is_blamed_and_not_the_leader_that_the_operator_then_deleted(play, cluster, said, monkeypatch):
    run = play.launch(nodes=2, max_restarts=0)
    leader, worker = play.running(count=2)
    leader.lingers = worker.lingers = True
    monkeypatch.setattr(follow, "POLL_SECONDS", 2)  # The real operator has done it all between two looks.
    said.wait_for("is running")
    time.sleep(0.5)
    cluster.admin.delete("Pod", worker.name)
    assert f"Pod {worker.name} was lost (it was deleted)" in error_of(run)
    assert leader.terminating


def test_the_next_attempt_waits_until_the_last_ones_pods_have_gone(play, cluster, said):
    run = play.launch(nodes=2)
    leader, worker = play.running(count=2)
    leader.lingers = True
    worker.exit(1)
    said.wait_for("Restart 1 of 3")
    time.sleep(1)
    assert len(cluster.jobs) == 1

    leader.lingers = False
    play.succeed(play.running(job=2, count=2))
    assert not run.result(60).reused


@pytest.mark.parametrize(
    ("fate", "reason"),
    [
        (lambda pod: pod.wait("ImagePullBackOff", 'Back-off pulling image "x"'), "ImagePullBackOff: Back-off pulling"),
        (lambda pod: pod.unschedulable("0/3 nodes are available: Insufficient gpu"), "Insufficient gpu"),
    ],
    ids=["image", "scheduling"],
)
def test_a_pod_that_cannot_start_fails_with_its_reason_after_the_timeout(play, cluster, fate, reason):
    began, run = time.monotonic(), play.launch(nodes=2, start_timeout=3)
    leader, worker = play.pods(count=2)
    leader.start()
    fate(worker)

    error = error_of(run)
    assert time.monotonic() - began >= 3
    assert "did not start in 3 s" in error
    assert reason in error
    assert worker.name in error
    assert len(cluster.jobs) == 1
    assert cluster.live_jobs() == []


def test_a_reason_that_only_an_event_gives_is_shown(play, cluster, said):
    play.launch()
    (pod,) = play.pods()
    pod.wait("ContainerCreating", "")
    about = {"kind": "Pod", "name": pod.name, "namespace": cluster.namespace}
    event = {"type": "Warning", "reason": "FailedMount", "message": "no such share", "lastTimestamp": now()}
    cluster.admin.create({"kind": "Event", "metadata": {"name": "mount"}, "involvedObject": about, **event})
    assert said.wait_for("FailedMount") == "FailedMount: no such share."


def test_a_missing_secret_is_the_reason_given(play, cluster, said):
    cluster.kubelet.runs_commands = True
    play.launch(hub_secret="absent")
    assert "Secret absent" in said.wait_for("CreateContainerConfigError")


def test_a_pod_that_pod_security_refuses_is_the_reason_given(play, said):
    play.launch(pod_patch={"spec": {"hostPID": True}})
    assert "hostPID=true" in said.wait_for("violates PodSecurity")


def test_an_account_that_may_not_list_events_still_follows_its_job(play, cluster, said):
    """KFP's own Role is such a one."""
    rules = cluster.admin.get("Role", "kfp-rlhf")["rules"]
    cluster.admin.patch(
        "Role",
        "kfp-rlhf",
        {"rules": [rule | {"resources": [each for each in rule["resources"] if each != "events"]} for rule in rules]},
    )
    assert "Its pods are still being set up" in error_of(play.launch(start_timeout=3))


def test_a_job_that_no_operator_takes_up_does_not_wait_for_ever(play, cluster):
    cluster.operator.is_running = False
    assert "It has no pods. Is Kubeflow's training operator" in error_of(play.launch(start_timeout=1))


@both_kinds
def test_a_job_that_waits_in_a_queue_or_is_sent_back_to_it_is_not_stuck(play, cluster, said, launcher):
    run = play.launch(launcher=launcher, queue="team", start_timeout=3, max_restarts=0)
    said.wait_for("waiting in its queue")
    time.sleep(3.2)
    (job,) = cluster.jobs
    cluster.operator.suspend(job, False)
    play.running()
    said.wait_for("is running")

    cluster.operator.suspend(job)
    eventually(lambda: sum("waiting in its queue" in line for line in said) == 2, "the second wait")
    eventually(lambda: not cluster.admin.list("Pod"), "the pod to go")
    cluster.operator.suspend(job, False)
    play.succeed(play.running())
    assert not run.result(60).reused
    assert len(cluster.jobs) == 1


@both_kinds
def test_a_job_that_passes_its_deadline_is_not_restarted(play, cluster, launcher):
    assert "passed its deadline" in error_of(play.launch(launcher=launcher, deadline=2))
    assert len(cluster.jobs) == 1


def test_the_launcher_keeps_a_deadline_that_the_operator_does_not(play, cluster):
    run = play.launch(launcher="trainjob", deadline=3, patch={"spec": {"activeDeadlineSeconds": None}})
    play.running()
    assert "passed its deadline" in error_of(run)
    assert cluster.live_jobs() == []


def test_a_job_that_succeeds_without_an_artifact_is_no_success(play):
    run = play.launch()
    play.running()[0].exit(0)
    assert "there is no artifact at" in error_of(run)


def test_a_job_that_someone_deletes_is_not_brought_back(play, cluster):
    run = play.launch()
    play.running()
    cluster.admin.delete("PyTorchJob", cluster.jobs[0]["metadata"]["name"])
    assert "was deleted" in error_of(run)
    assert len(cluster.jobs) == 1
