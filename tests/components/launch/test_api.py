import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import pytest

from kfp_rlhf.components.launch import api
from kfp_rlhf.trainer.errors import InputError, RlhfError
from tests.cluster.control_plane import write_kubeconfig

pytestmark = pytest.mark.slow


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as upstream, contextlib.suppress(OSError):
            peers = {self.request: upstream, upstream: self.request}
            while self.server.is_up:
                for source in select.select(list(peers), [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    peers[source].sendall(data)


@pytest.fixture
def link(cluster, monkeypatch):
    """A relay between the launcher and the API server. With `is_up` off, it drops every connection."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forward) as server:
        server.target, server.is_up = ("127.0.0.1", urlsplit(cluster.admin.url).port), True
        client = cluster.client_of("kfp-rlhf")
        client.url = f"https://127.0.0.1:{server.server_address[1]}"
        monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(cluster.folder / "relayed", client)))
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.is_up = False
        server.shutdown()


def test_an_outage_loses_no_line_and_restarts_nothing(link, play, cluster, said):
    run = play.launch()
    (leader,) = play.running()
    leader.print("before")
    said.wait_for("before")
    link.is_up = False
    said.wait_for("Kubernetes does not answer")
    leader.print("during")
    play.succeed([leader])
    link.is_up = True

    assert not run.result(60).reused
    assert [line for line in said if line in ("before", "during")] == ["before", "during"]
    assert len(cluster.jobs) == 1


def test_a_long_outage_fails_the_launcher_and_leaves_the_job_to_be_found_again(link, play, cluster, said, monkeypatch):
    monkeypatch.setattr(api, "OUTAGE_SECONDS", 0.3)
    run = play.launch()
    play.running()
    link.is_up = False
    with pytest.raises(RlhfError, match=r"Cannot reach Kubernetes at https://127\.0\.0\.1"):
        run.result(60)
    assert len(cluster.live_jobs()) == 1


def test_a_refusal_is_retried_only_just_after_an_outage(cluster, monkeypatch):
    client, denied = api.Api(), api.Refused(403, "the roles are not read yet")
    answers = [ConnectionError("down"), denied, b'{"items": []}', denied]

    def send(*_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(client, "_send", send)
    assert client.find(api.PODS) == []
    with pytest.raises(api.Refused):
        client.find(api.PODS)


def test_a_missing_permission_is_the_users_to_mend(play, cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_of("default")))
    with pytest.raises(InputError, match=r"cannot list resource \"pytorchjobs\".*Apply images/manifests"):
        play.launch().result(60)


@pytest.mark.parametrize("content", [None, "", "not: [yaml", "apiVersion: v1"])
def test_an_unusable_kubeconfig_is_one_clear_error(tmp_path, monkeypatch, content):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content)
    monkeypatch.setenv("KUBECONFIG", str(path))
    with pytest.raises(InputError, match=f"Cannot use {path} to reach a cluster.*Set KUBECONFIG"):
        api.Api()
