import pytest

from kfp_rlhf.components.launch import follow
from kfp_rlhf.trainer.runtime import console
from tests.cluster.client import eventually
from tests.cluster.fixtures import api_server, cluster  # noqa: F401
from tests.cluster.play import Play


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(follow, "SETTLE_SECONDS", 1.0)


@pytest.fixture
def play(cluster, tmp_path):  # noqa: F811
    with Play(cluster, tmp_path) as play:
        yield play


class Said(list):
    def wait_for(self, text):
        return eventually(lambda: next((line for line in self if text in line), None), f"{text!r} in {self}")


@pytest.fixture
def said(monkeypatch):
    """The lines that launchers in this process have shown."""
    lines = Said()
    monkeypatch.setattr(console, "show", lambda event: lines.append(event.get("text", "")))
    return lines
