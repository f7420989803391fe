"""A cluster that is up already: two nodes on loopback, with two CPUs and with one."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from ray.util.placement_group import placement_group

from kfp_rlhf.trainer.config.strategies import GroupShape
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.rl.on_ray import group, node
from kfp_rlhf.trainer.rl.on_ray.cluster import connected
from tests import ray_workers
from tests.cluster.client import eventually
from tests.meddling import meddling
from tests.stages import assert_same_result, loose_settings, run

pytestmark = pytest.mark.slow

THREE_WORKERS = {"placement": "ray", "lora_rank": 2, "num_initial_nodes": 0}


@pytest.fixture(scope="module")
def address():
    os.environ.setdefault(node.TOKEN_VARIABLE, secrets.token_hex())
    with node.running("127.0.0.1", cpus=2, gpus=0) as first, node.running("127.0.0.1", 1, 0, head=first.head):
        yield first.head


def test_a_dead_worker_fails_the_stage_and_the_same_command_or_a_colocated_one_resumes(
    ppo, colocated, address, tmp_path, monkeypatch, capfd
):
    """The actor is in a call that never returns, and the worker that dies is idle. Only its death can end the wait."""
    command = {**ppo, **THREE_WORKERS, "ray_address": address, "strategy": "colossalai_zero2"}
    marks = [tmp_path / "out/checkpoints/step-00000001/manifest.json", tmp_path / "began actor generate 2"]

    def kill():
        try:
            eventually(lambda: all(mark.exists() for mark in marks), "a checkpoint, written beside generation", 300)
        finally:
            os.kill(workers()["reward_model 0"]["pid"], signal.SIGKILL)

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        workers = ray_workers.watch(patch, tmp_path, stall_at=2)
        killing = pool.submit(kill)
        with pytest.raises(RlhfError, match=r"worker reward_model 0 died.* The same command resumes") as failure:
            run("ppo", tmp_path / "out", **command)
        killing.result()
    assert failure.value.exit_code == 1
    assert workers()["actor 0"]["roles"] == ["actor", "reference"]
    eventually(lambda: not any(psutil.pid_exists(each["pid"]) for each in workers().values()), "the others to end")

    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    for output, values in {"out": command, "copy": ppo | {"lora_rank": 2}}.items():
        expected = colocated(lora_rank=2)
        capfd.readouterr()
        assert_same_result(run("ppo", tmp_path / output, **values), expected)
        printed = capfd.readouterr()
        assert "Resuming after step 1." in printed.err
        assert printed.out == ""


def test_workers_that_find_the_critics_files_damaged_keep_nothing_of_the_actors(
    ppo, colocated, address, tmp_path, capfd
):
    with meddling(stop_before=2):
        run("ppo", tmp_path / "out", **ppo, lora_rank=2)
    damaged = tmp_path / "out/checkpoints/step-00000001/critic/rank-0.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    finished = run("ppo", tmp_path / "out", **ppo, **THREE_WORKERS, ray_address=address)
    assert f"Passing over a damaged checkpoint: {damaged} does not match" in capfd.readouterr().err
    assert_same_result(finished, colocated(lora_rank=2))


def failing():
    """A worker that is quick to start: a local class travels by value, and so imports no torch."""

    class Failing:
        def __init__(self, rank, size):
            self.rank = rank

        @ray.method(concurrency_group="beside")
        def live(self):
            threading.Event().wait()

        def fail(self, error):
            if self.rank == 0:  # It waits for the second, as in a collective.
                threading.Event().wait()
            raise error

    return Failing


@contextlib.contextmanager
def actors(address, monkeypatch, worker):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(group, "Worker", worker)
    shape = GroupShape(nodes=2, per_node=1, strategy="ddp")
    with connected(loose_settings(placement="ray", ray_address="auto")):
        yield group.Group("actor", shape, group.reserve({"actor": shape}))


def test_an_error_on_one_rank_is_raised_as_it_was_though_another_rank_waits(address, monkeypatch):
    with actors(address, monkeypatch, failing()) as two:
        for error in (InputError("A bad row."), ZeroDivisionError("A bug.")):
            with pytest.raises(type(error)) as failure:
                group.wait([two.ask("fail", error)], [two])
            assert (type(failure.value), str(failure.value)) == (type(error), str(error))
            assert "in fail" in str(failure.value.__cause__)


def test_a_node_that_lacks_the_package_is_not_taken_for_a_death(address, monkeypatch):
    module = types.ModuleType("only_on_the_driver")
    module.Failing = type("Failing", (failing(),), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    cause = r"could not start: ModuleNotFoundError: No module named 'only_on_the_driver'\. Install"
    with actors(address, monkeypatch, module.Failing) as two, pytest.raises(InputError, match=cause):
        group.wait([two.ask("fail", None)], [two])


def test_a_cluster_that_is_too_small_says_what_it_lacks(ppo, address, tmp_path):
    lacks = r"lacks 2 of the 5 CPUs that the groups need \(actor 2, critic 1, reference 1, reward_model 1\).* 2 \+ 1\."
    with pytest.raises(InputError, match=lacks):
        run("ppo", tmp_path / "out", **ppo, placement="ray", ray_address=address, num_actor_nodes=2)


def test_a_cluster_that_is_busy_is_waited_for_and_then_names_the_group_without_room(address, monkeypatch, capfd):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(group, "_SECONDS_IN_SILENCE", 0.5)
    monkeypatch.setattr(group, "_SECONDS_TO_WAIT", 0.5)
    settings = loose_settings(**THREE_WORKERS, ray_address="auto")
    with connected(settings):
        ray.get([placement_group([{"CPU": 1}]).ready() for _ in range(3)], timeout=60)
        with pytest.raises(RlhfError, match="still holds the CPUs for: actor, critic, reward_model") as failure:
            group.reserve(settings.ray_groups())
    assert failure.value.exit_code == 1
    assert "Waiting for other work" in capfd.readouterr().err


def test_a_wrong_token_is_named(address):
    program = f"""
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.runtime.failure import recording_failure
from kfp_rlhf.trainer.rl.on_ray.cluster import connected
with recording_failure(), connected(PpoSettings.model_construct(ray_address="{address}")): pass
"""
    environment = os.environ | {node.TOKEN_VARIABLE: "wrong"}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 2, ended.stderr
    assert f"The Ray cluster at {address} needs its token. Set RAY_AUTH_TOKEN" in ended.stderr


def test_an_address_at_which_nothing_listens_is_named(ppo, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(RlhfError, match=f"Cannot join the Ray cluster at {address}: .*refused"):
            run("ppo", tmp_path / "out", **ppo, placement="ray", ray_address=address)
