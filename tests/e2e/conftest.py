"""The end-to-end suite, for any cluster. tests/README.md has its variables, and says what it creates."""

import os
from pathlib import Path

import pytest

from tests.e2e.kube import KUBECONFIG, Namespace
from tests.e2e.team import Team

NAMESPACE = os.environ.get("E2E_NAMESPACE", "kfp-rlhf-e2e")
MANIFESTS = Path(__file__).parents[2] / "images" / "manifests"
_NEEDED = ("E2E_KUBECONFIG", "E2E_ROOT", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def pytest_sessionstart(session):
    """A namespace that is there already is used as it is, and stays."""
    if missing := [name for name in _NEEDED if not os.environ.get(name)]:
        raise pytest.UsageError(f"Set {', '.join(missing)}, as tests/README.md says.")
    os.environ.update(KUBECONFIG=KUBECONFIG, AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
    os.environ.pop("RLHF_WEBHOOK", None)
    namespace = Namespace(NAMESPACE)
    if not namespace.get("namespace", NAMESPACE):
        metadata = {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        namespace.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        session.config.add_cleanup(lambda: namespace.kubectl("delete", "namespace", NAMESPACE))
        namespace.kubectl("apply", "--kustomize", MANIFESTS)


@pytest.fixture
def namespace():
    return Namespace(NAMESPACE)


@pytest.fixture
def team(namespace, tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path / "cache"))
    with Team(namespace, tmp_path) as team:
        yield team
