import logging

import pytest

from kfp_rlhf.components.launch import follow
from kfp_rlhf.trainer.log import log
from tests.cluster.client import eventually
from tests.cluster.fixtures import api_server, cluster  # noqa: F401
from tests.cluster.play import Play


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(follow, "SETTLE_SECONDS", 1.0)


@pytest.fixture
def play(cluster, tmp_path):  # noqa: F811
    with Play(cluster, tmp_path) as play:
        yield play


class Said(list):
    def wait_for(self, text):
        return eventually(lambda: next((line for line in self if text in line), None), f"{text!r} in {self}")


@pytest.fixture
def said():
    """The lines that launchers in this process have logged."""
    lines, handler = Said(), logging.Handler(logging.INFO)
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
