"""Real processes that are killed, stopped and starved, on a folder and on a real S3 server behind a faulty proxy."""

import itertools
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from kfp_rlhf.trainer import loop
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from tests import forks, tiny
from tests.cluster.client import eventually
from tests.forks import Trainer
from tests.stages import assert_same_weights, curve, run, settings_of

pytestmark = pytest.mark.slow
every_stage = pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "moe"])
RLHF = [sys.executable, "-m", "kfp_rlhf.pipelines"]


@pytest.fixture
def settings(six_steps):
    return lambda stage, output, **values: settings_of(stage, output=output, **six_steps(stage) | values)


@pytest.fixture
def assert_whole(unbroken):
    def check(stage, output, tolerance=0):
        artifact = Artifact.open(output)
        artifact.fetch()
        assert artifact.location.names() == sorted(["manifest.json", *artifact.manifest.files])
        assert curve(artifact, "step") == [1, 2, 3, 4, 5, 6]
        assert curve(artifact) == pytest.approx(curve(unbroken(stage)), abs=tolerance, rel=0)
        assert_same_weights(artifact, unbroken(stage), tolerance)

    return check


def resumed_after(log):
    return int(found[1]) if (found := re.search(r"Resuming after step (\d+)", log)) else 0


# Where a process dies, and the step after which the next one then resumes.
KILLS = [
    ("write", r"step-00000002/.*safetensors", 1),
    ("write", r"step-00000004/manifest", 3),  # All of step 4's files are there. Step 3 ends an epoch.
    ("delete", r"step-00000003/.*safetensors", 5),  # An old checkpoint is half removed.
    ("write", r"staged/.*safetensors", 5),
    ("write", r"out/model/model\.safetensors", 5),  # The files are chosen, and some are in place.
    ("delete", r"step-00000005/.*safetensors", 0),  # The artifact is finished, and not yet tidy.
]


@pytest.mark.invariant(number=36)
@pytest.mark.invariant(number=37)
@every_stage
def test_sigkill_in_the_midst_of_a_write_loses_nothing(settings, assert_whole, six_steps, request, place, stage):
    proxy = request.getfixturevalue("proxy") if place.startswith("s3:") else None
    output, expected = f"{place}/out", 0
    for action, pattern, then in KILLS if stage == "sft" else KILLS[1:4:2]:  # The store's part is the same in all.
        local = [] if proxy else [(forks.killed_before, action, pattern)]
        trainer = Trainer(settings(stage, output), (forks.no_save_put_off,), *local)

        def kill(sent, method={"write": "PUT", "delete": "DELETE"}[action], pattern=pattern, trainer=trainer):
            if sent.method == method and re.search(pattern, sent.path):
                trainer.send(signal.SIGKILL)
                return "reset"
            return None

        if proxy:
            proxy.fault = kill
        assert trainer.wait() == -signal.SIGKILL, trainer.log
        assert (resumed_after(trainer.log), "damaged" in trainer.log) == (expected, False)
        assert bool(Artifact.find(locate(output))) == (then == 0)
        expected = then
    if proxy:
        proxy.fault = lambda sent: None
    run(stage, output, **six_steps(stage))
    assert_whole(stage, output)


@pytest.mark.invariant(number=36)
@every_stage
def test_sigterm_saves_at_the_end_of_the_step(settings, assert_whole, six_steps, place, stage, capfd):
    done = 0
    for step in (2, 6) if stage == "sft" else (2,):
        trainer = Trainer(settings(stage, place, save_interval=0), (forks.signal_in_step, step, signal.SIGTERM))
        assert trainer.wait() == 143
        assert f"Error: {stage} got SIGTERM, and saved after step {step}." in trainer.log
        assert resumed_after(trainer.log) == done
        done = step
    run(stage, place, **six_steps(stage))
    assert resumed_after(capfd.readouterr().err) == done
    assert_whole(stage, place)


@pytest.mark.invariant(number=36)
@pytest.mark.parametrize(("place", "stage"), [("folder", "sft"), ("s3", "ppo")], indirect=["place"])
def test_sigterm_to_one_rank_makes_all_save_and_leave(settings, assert_whole, six_steps, place, stage, capfd):
    faults = [[], [(forks.signal_in_step, 4, signal.SIGTERM)]]
    with forks.nodes(settings(stage, place, save_interval=0), faults) as ranks:
        assert [rank.wait() for rank in ranks] == [143, 143]
    run(stage, place, **six_steps(stage))
    assert resumed_after(capfd.readouterr().err) == 4
    assert_whole(stage, place, tolerance=1e-4)


def started_steps(process, output):
    """Waits until a command is in its training loop, and gives the processes that it has started."""
    steps = eventually(lambda: process.poll() is not None or list(output.rglob("steps.jsonl")), "a step", 240)
    assert steps is not True, "The command ended."
    family = psutil.Process(process.pid).children(recursive=True)
    # A fork server runs one thread. Each process of ours has another, which watches its parent.
    return [each for each in family if each.num_threads() > 1]


def test_rlhf_run_passes_sigterm_on_through_the_step_and_torchrun(tmp_path):
    changes = ["--set=sft.nproc=2", "--set=sft.max_steps=100000", "--set=sft.save_interval=0"]
    with subprocess.Popen([*RLHF, "run", "smoke", "--root", tmp_path, *changes], stderr=subprocess.PIPE) as process:
        try:
            family = started_steps(process, tmp_path)
        finally:
            process.terminate()
        said = process.communicate(timeout=120)[1].decode()
    assert (process.returncode, "Traceback" in said) == (143, False), said
    [step] = set(re.findall(r"sft got SIGTERM, and saved after step (\d+)", said))
    [manifest] = tmp_path.glob("sft/*/checkpoints/*/manifest.json")
    checkpoint = Artifact.open(manifest.parent)
    assert (len(checkpoint.rows("steps.jsonl")), len(checkpoint.files("model/"))) == (int(step), 2)
    assert [each.as_dict(["status", "cmdline", "ppid"]) for each in family if each.is_running()] == []


def test_workers_do_not_outlive_a_launcher_that_was_killed(six_steps, tmp_path):
    values = six_steps("sft") | {"output": tmp_path, "max_steps": 100000, "save_interval": 0, "nproc": 2}
    with subprocess.Popen([*RLHF, "sft", *(f"--{name}={value}" for name, value in values.items())]) as process:
        try:
            family = started_steps(process, tmp_path)
        finally:
            process.kill()
    _, alive = psutil.wait_procs(family, timeout=60)
    alive = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    for each in alive:
        each.kill()
    assert (len(family), alive) == (3, [])
    assert len(list(tmp_path.glob("checkpoints/*/manifest.json"))) == 1


@pytest.mark.parametrize(
    ("death", "said"), [(signal.SIGKILL, "by peer"), (signal.SIGSTOP, "Rank 1 gave no sign of life for 4 s")]
)
def test_one_dead_rank_ends_the_others(settings, tmp_path, death, said):
    """A stopped process is like a lost node: it closes no connection."""
    faults = [[], [(forks.signal_in_step, 3, death)], []]
    with forks.nodes(settings("sft", tmp_path), faults, RLHF_SILENCE_SECONDS="4") as (first, _, last):
        assert (first.wait(60), last.wait(60)) == (1, 1)
        assert said in first.log + last.log
    assert Artifact.find(locate(str(tmp_path))) is None


def test_a_rank_that_is_only_slow_is_waited_for(settings, proxy, s3):
    """The leader's upload outlasts the silence that is allowed, after the other rank has left."""

    def dawdle(sent):
        if sent.method == "PUT" and re.search(r"staged/.*safetensors$", sent.path):
            time.sleep(6)

    proxy.fault = dawdle
    with forks.nodes(settings("sft", s3), [[], []], RLHF_SILENCE_SECONDS="4") as ranks:
        assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.invariant(number=37)
def test_two_runs_that_write_one_output_at_once_both_end_well(settings, assert_whole, place):
    pair = [Trainer(settings("sft", place, micro_batch_tokens=tokens)) for tokens in (2048, 1)]
    assert [each.wait() for each in pair] == [0, 0], [each.log for each in pair]
    assert_whole("sft", place, tolerance=1e-4)


def test_a_flaky_server_and_an_outage_only_delay_a_run(settings, assert_whole, proxy, s3):
    faults = itertools.cycle(["busy", None, None, "reset", None, None, "unanswered", *[None] * 10])
    outage = threading.Thread(target=lambda: (proxy.go_away(), time.sleep(3), proxy.come_back()))

    def fault(sent):
        if "step-00000003" in sent.path and not outage.ident:
            outage.start()
        return next(faults)

    proxy.fault = fault
    trainer = Trainer(settings("sft", s3), (forks.no_save_put_off,), RLHF_OUTAGE_SECONDS="", AWS_MAX_ATTEMPTS="1")
    assert trainer.wait() == 0, trainer.log
    outage.join()
    assert re.search(r"Trying again for up to (29\d|300) s", trainer.log)  # The first try has taken some of it.
    proxy.fault = lambda sent: None
    assert_whole("sft", s3)


def test_training_goes_on_while_a_checkpoint_is_uploaded(six_steps, assert_whole, proxy, s3, monkeypatch):
    """From the first step to the last, the server answers nothing."""
    answering, real, held = threading.Event(), loop.learning_rate, []

    def rate(settings, step, total):
        if step == 1:
            answering.clear()
        if step == total:
            eventually(lambda: any("step-00000001" in path for path in held), "the upload")
            answering.set()
        return real(settings, step, total)

    def hold(sent):
        if not answering.is_set():
            held.append(sent.path)
        return None if answering.wait(30) else (400, b"")

    answering.set()
    proxy.fault = hold
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", rate)
        run("sft", s3, **six_steps("sft"))
    assert_whole("sft", s3)


@pytest.mark.parametrize("save_interval", [1, 0])
def test_a_full_disk_is_named_and_the_same_command_resumes(settings, assert_whole, tmp_path, save_interval):
    values = settings("sft", tmp_path, save_interval=save_interval)  # It fills with a checkpoint, or with the model.
    trainer = Trainer(values, (forks.file_size_limit, 50_000))
    assert trainer.wait() == 2
    assert re.search(r"Error: Cannot write in the cache, .*: File too large\. Make room there", trainer.log)
    assert "Traceback" not in trainer.log
    assert Trainer(values).wait() == 0
    assert_whole("sft", tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on a process's memory")
@pytest.mark.parametrize(
    ("stage", "too_much", "advice", "heeded"),
    [
        ("sft", {"batch_size": 200}, "Lower micro_batch_tokens", {"micro_batch_tokens": 100}),
        ("sft", {"lora_rank": 4096}, "weights or their optimizer", None),
        ("ppo", {"rollout_size": 200, "sampler_batch_size": 200}, "Lower sampler_batch_size", None),
    ],
)
def test_out_of_memory_says_which_setting_to_lower(settings, tmp_path, stage, too_much, advice, heeded):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 2**15}
    model = tiny.build(tmp_path / "wide", "llama", **sizes)
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(200))
    values = {"model": model, "data": data, "max_steps": 1, "micro_batch_tokens": 10**6} | too_much
    limit = (forks.memory_limit, 500 * 2**20)
    trainer = Trainer(settings(stage, tmp_path / "out", **values), limit)
    assert trainer.wait() == 2, trainer.log
    assert re.search(f"Error: Out of memory .*{advice}", trainer.log), trainer.log
    if heeded:
        assert Trainer(settings(stage, tmp_path / "out", **values | heeded), limit).wait() == 0
