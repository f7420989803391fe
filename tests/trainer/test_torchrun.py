import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest
from torch.distributed import run

from kfp_rlhf.trainer import Artifact, torchrun
from tests import fork_server, tiny
from tests.cluster.client import eventually


def test_the_grace_period_reaches_any_supported_torchrun(monkeypatch):
    configs = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torchrun.logging, "disable", lambda level: None)
    monkeypatch.setattr(run, "run", lambda arguments: configs.append(run.config_from_args(arguments)[0]))
    torchrun.main(["--nproc-per-node=2", "--shutdown-timeout=90", "sft", "@unread"])
    [config] = configs
    assert config.nproc_per_node == 2
    assert getattr(config, "shutdown_timeout", None) == (90 if hasattr(type(config), "shutdown_timeout") else None)


@pytest.mark.parametrize(("nodes", "is_loopback"), [("1", True), ("2", False)])
def test_a_job_of_one_pod_does_not_meet_at_the_operators_address(monkeypatch, nodes, is_loopback):
    configs = []
    operator = {"PET_NNODES": nodes, "PET_MASTER_ADDR": "job-worker-0", "PET_MASTER_PORT": "23456"}
    monkeypatch.setattr(os, "environ", os.environ | operator)
    monkeypatch.setattr(torchrun.logging, "disable", lambda level: None)
    monkeypatch.setattr(run, "run", lambda arguments: configs.append(run.config_from_args(arguments)[0]))
    torchrun.main(["sft", "@unread"])
    assert configs[0].rdzv_endpoint.startswith("127.0.0.1:" if is_loopback else "job-worker-0:23456")


@pytest.mark.slow
def test_two_processes_listen_only_on_loopback_and_show_no_setting_on_a_command_line(tmp_path):
    flags = ["--model=builtin://tiny-llama", "--data=builtin://smoke/instructions.jsonl", f"--output={tmp_path}/out"]
    command = [sys.executable, "-m", "kfp_rlhf.pipelines", "sft", *flags, "--nproc=2", "--max-steps=100000"]
    # As on a site that names its fast network. No such interface exists, so nothing can listen there.
    site = {"GLOO_SOCKET_IFNAME": "absent0", "NCCL_SOCKET_IFNAME": "absent0"}
    steps = tmp_path / "out" / "steps.jsonl"
    with contextlib.ExitStack() as stack:
        rlhf = stack.enter_context(subprocess.Popen(command, env=os.environ | site | {fork_server.NO_FORK: "1"}))
        stack.callback(rlhf.terminate)
        eventually(lambda: rlhf.poll() is not None or (steps.exists() and steps.read_text()), "a step", seconds=600)
        assert rlhf.poll() is None
        tree = psutil.Process(rlhf.pid).children(recursive=True)
        listening = [[each.laddr.ip for each in one.net_connections() if each.status == "LISTEN"] for one in tree]
        commands = [" ".join(process.cmdline()) for process in tree]
    assert sum(map(bool, listening)) == 3, "torchrun's store, and gloo in each rank"
    assert {ip for ips in listening for ip in ips} == {"127.0.0.1"}
    assert not [command for command in commands if "instructions.jsonl" in command]


@pytest.mark.slow
@pytest.mark.parametrize("started_by", ["rlhf", "a pod"])
def test_raw_data_is_prepared_once_and_not_by_each_rank(tiny_model, tmp_path, started_by):
    """Only the leader logs, so the ranks' folders in the cache tell who prepared anything."""
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.conversations(8))
    values = {"model": tiny_model("llama"), "data": data, "output": str(tmp_path / "out"), "max_steps": 100000}
    commands = {
        "rlhf": ["kfp_rlhf.pipelines", "sft", "--nproc=2", *(f"--{name}={value}" for name, value in values.items())],
        "a pod": ["kfp_rlhf.trainer.torchrun", "--nproc-per-node=2", "sft", json.dumps(values)],
    }
    environment, steps = os.environ | {"RLHF_CACHE": str(tmp_path / "cache")}, tmp_path / "out/steps.jsonl"
    with subprocess.Popen([sys.executable, "-m", *commands[started_by]], env=environment) as process:
        try:
            eventually(lambda: process.poll() is not None or steps.exists(), "a step", seconds=300)
            prepared = list((tmp_path / "cache").rglob("instructions/train.parquet"))
        finally:
            process.terminate()
    [checkpoint] = tmp_path.glob("out/checkpoints/*")
    assert (len(prepared), len(Artifact.open(checkpoint).files("model/"))) == (1, 2)
