"""Jobs whose pods run their real commands."""

import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kfp_rlhf.trainer.data.sources import BUILTIN
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.location import locate
from tests.cluster.client import eventually
from tests.cluster.play import SFT, launch_stage

pytestmark = pytest.mark.slow
AWKWARD = """$(HOME) $$ ${local_rank} {{x}} "it's" python3.11 é"""


def test_a_preempted_worker_restarts_two_nodes_from_the_checkpoint_in_s3_and_no_secret_shows(cluster, s3, said):
    values = SFT | {"output": s3, "max_steps": 60, "batch_size": 4, "save_interval": 5, **cluster.s3_secret()}
    values |= {"launcher": "pytorchjob", "nodes": 2, "max_restarts": 1}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(launch_stage, "sft", values)
        checkpoints = locate(s3) / "checkpoints"
        eventually(lambda: run.done() or any("manifest" in name for name in checkpoints.names()), "a checkpoint", 180)
        next(pod for pod in cluster.pods if pod.name.endswith("worker-1")).preempt()
        artifact = run.result(180).artifact

    steps = [json.loads(line)["step"] for line in locate(s3).read("steps.jsonl").splitlines()]
    assert steps == list(range(1, 61))
    assert len(cluster.jobs) == 2
    assert "sft 1/60" in cluster.pods[0].log
    assert "sft 1/60" not in cluster.pods[2].log
    assert "sft 60/60" in cluster.pods[2].log
    shown = [json.dumps(cluster.jobs), *said, *(pod.log for pod in cluster.pods), repr(artifact.manifest)]
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in "".join(shown)


def test_a_trainjob_runs_prepare_on_a_volume_and_awkward_text_reaches_it_unchanged(cluster, tmp_path):
    source, output = tmp_path / f"{AWKWARD}.jsonl", tmp_path / AWKWARD
    shutil.copy(BUILTIN / "smoke" / "instructions.jsonl", source)
    volume = {"mountPath": str(tmp_path), "persistentVolumeClaim": {"claimName": "work"}}
    values = {"instructions": str(source), "output": str(output), "volumes": [volume]}
    environment = {"HOME": str(tmp_path / "home"), "NOTE": AWKWARD}  # With its own HOME, the pod is a new Python.

    artifact = launch_stage("prepare", values | {"launcher": "trainjob", "env": environment}).artifact

    assert artifact.manifest.settings["instructions"] == [str(source)]
    assert artifact.metrics["instructions"]["read"] == 256
    assert cluster.pods[0].environment["NOTE"] == AWKWARD


def test_a_job_that_asked_for_a_gpu_does_not_train_on_the_cpu(cluster, s3):
    values = SFT | {"output": s3, "launcher": "auto", "gpus": 1, "max_restarts": 0}
    with pytest.raises(RlhfError, match="gpus is 1, but CUDA does not start"):
        launch_stage("sft", values | cluster.s3_secret())
    assert list(locate(s3).names()) == []


@pytest.mark.parametrize("gpus", [1, 2])
def test_nor_does_a_local_stage(tmp_path, gpus):
    with pytest.raises(RlhfError, match=f"gpus is {gpus}, but CUDA does not start"):
        launch_stage("sft", SFT | {"output": str(tmp_path / "out"), "gpus": gpus})


def test_a_job_requests_the_disk_that_its_model_takes(play, s3, tiny_model):
    sizes = {path.name: path.stat().st_size for path in Path(tiny_model("llama")).iterdir()}
    for name in sizes:
        (locate(s3) / "model").write(name, (Path(tiny_model("llama")) / name).read_bytes())
    (locate(s3) / "model").write("more.safetensors", bytes(3 * 2**20))
    play.launch(model=f"{s3}/model")
    assert play.pods()[0].container["resources"] == {
        "requests": {"ephemeral-storage": f"{math.ceil(3 + sum(sizes.values()) / 2**20)}Mi"}
    }


def test_in_a_queue_it_requests_no_disk_unasked(play, cluster, s3, tiny_model):
    for path in Path(tiny_model("llama")).iterdir():
        (locate(s3) / "model").write(path.name, path.read_bytes())
    play.launch(model=f"{s3}/model", queue="team")
    assert "ephemeral-storage" not in json.dumps(eventually(lambda: cluster.jobs, "the job"))


def test_a_mistake_in_the_data_comes_back_through_torchrun_as_bad_input_and_is_not_retried(cluster, s3):
    locate(s3).write("rows.jsonl", b'{"colour": "red"}\n')
    values = {"instructions": f"{s3}/rows.jsonl", "output": f"{s3}/out", "launcher": "pytorchjob"}
    with pytest.raises(InputError, match=r"(?s)rows\.jsonl.*\(In pod rlhf-prepare-\w+-1-worker-0\.\)"):
        launch_stage("prepare", values | cluster.s3_secret())
    assert len(cluster.jobs) == 1
    assert cluster.live_jobs() == []
