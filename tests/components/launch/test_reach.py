import pytest

from kfp_rlhf.components.launch import Request, describe
from kfp_rlhf.components.launch.reach import for_pods, require_reachable
from kfp_rlhf.trainer.errors import InputError
from tests.cluster.play import SFT, launch_stage

CLAIM = {"mountPath": "/data", "persistentVolumeClaim": {"claimName": "data"}}


def request(**values):
    return Request.parse("sft", SFT | {"output": "s3://bucket/out", "launcher": "pytorchjob"} | values, "test")


@pytest.mark.parametrize("name", ["output", "model", "data", "chat_template"])
@pytest.mark.parametrize("path", ["/elsewhere/x", "/database/x", "/data/../x", "./x", "judge.py:score"])
def test_a_path_outside_every_volume_is_refused(name, path):
    with pytest.raises(InputError, match=f"{name} is the local path /.*s3://"):
        require_reachable(request(volumes=[CLAIM], **{name: path}))


def test_a_path_needs_a_volume_that_outlives_the_pod():
    values = {"model": "org/name", "chat_template": "plain", "output": "file:///data/out"}
    require_reachable(request(volumes=[CLAIM], **values))
    with pytest.raises(InputError, match="output is the local path /data/out"):
        require_reachable(request(volumes=[{"mountPath": "/data", "emptyDir": {}}], **values))


def test_a_launch_refuses_before_it_looks_for_a_cluster_and_a_dry_run_warns(tmp_path, monkeypatch, said):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    with pytest.raises(InputError, match="which a job's pods cannot see"):
        launch_stage("sft", SFT | {"output": str(tmp_path / "out"), "launcher": "pytorchjob"})
    assert "kind: PyTorchJob" in describe(request(output=str(tmp_path / "out")))
    assert said[-1].startswith("Warning: sft: output is the local path")


def test_relative_paths_become_absolute_and_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = for_pods(request(model="org/name", data="rows.jsonl")).settings
    assert (settings.model, settings.data) == ("org/name", str(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize(
    "uri", ["https://me:hunter2@h.example/a", "https://h.example/a?x=1&X-Amz-Signature=hunter2", "http://h/a?x=hunter2"]
)
def test_an_address_with_credentials_is_refused_without_showing_them(uri):
    with pytest.raises(InputError, match="whose credentials the job would show") as error:
        describe(request(data=uri))
    assert "hunter2" not in str(error.value)


def test_a_revision_with_slashes_is_no_path():
    assert for_pods(request(model="org/name@refs/pr/1")).settings.model == "org/name@refs/pr/1"
