"""A real S3 server behind a faulty network."""

import collections
import http.server
import json
import os
import threading

import pytest

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store import retry
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.registry import Registry
from tests.artifacts import evaluation, folder_with, model, output
from tests.s3_server import WRITER


@pytest.fixture
def clock(proxy, monkeypatch):
    """The default policy, on a clock that only its pauses move. The SDK's own quick retries are off."""

    class Clock:
        now, back_at = 0.0, None

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            if self.back_at and self.now >= self.back_at:
                self.back_at = None
                proxy.come_back()

    monkeypatch.delenv("RLHF_OUTAGE_SECONDS")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(retry, "time", Clock())
    monkeypatch.setattr("tenacity.nap.time", retry.time)
    return retry.time


def each_fails_once(fault):
    seen = collections.Counter()

    def decide(request):
        same = request.method, request.path.partition("uploadId")[0]
        seen[same] += 1
        return fault if seen[same] == 1 else None

    return decide


def test_a_server_that_is_away_for_four_minutes_is_waited_for(proxy, clock, s3, capfd):
    locate(s3).write("a", b"kept")
    proxy.go_away()
    clock.back_at = 240
    assert locate(s3).read("a") == b"kept"
    assert 240 <= clock.now <= 250
    said = capfd.readouterr().err.splitlines()
    assert f"Cannot read {s3}/a: the connection failed" in said[0]
    assert "Trying again for up to 300 s" in said[0]
    assert len(said) <= 9


def test_a_server_that_stays_away_is_given_up_once_and_is_not_the_users_fault(proxy, clock, s3):
    proxy.go_away()
    for _ in range(2):
        with pytest.raises(RlhfError, match="Check the server and AWS_ENDPOINT_URL") as raised:
            locate(s3).write("a", b"")
        assert (raised.value.exit_code, round(clock.now)) == (1, 300)
    proxy.come_back()
    locate(s3).write("a", b"")
    proxy.fault = each_fails_once("busy")
    assert locate(s3).names() == ["a"]


def test_a_check_does_not_wait(proxy, clock, s3, rlhf):
    proxy.go_away()
    ended = rlhf("check", "smoke", "--root", s3)
    assert (ended.code, clock.now) == (1, 0)
    assert "Check the server and AWS_ENDPOINT_URL" in ended.err


@pytest.mark.parametrize("fault", ["busy", "reset", "unanswered", "cut"])
def test_every_kind_of_request_outlasts_a_fault(proxy, clock, s3, fault):
    big, folder = os.urandom(9 * 2**20), folder_with("model/small", fault)
    (folder / "model" / "big").write_bytes(big)
    proxy.fault = each_fails_once(fault)
    made = output(s3, "sft", "one")
    with made.claimed():
        made.publish(folder, {"loss": 1})
    artifact = Artifact.open(made.location.uri)
    assert made.location.names() == ["manifest.json", "metrics.json", "model/big", "model/small"]
    assert (artifact.fetch("model/") / "big").read_bytes() == big
    assert (made.location.local(["model/small"]) / "model/small").read_text() == fault
    assert artifact.metrics == {"loss": 1}
    assert clock.now > 0


def test_a_promotion_whose_answer_is_lost_happens_once(proxy, clock, s3):
    evaluations = [evaluation(s3, model(s3, name)) for name in ("first", "second")]
    for version, each in enumerate(evaluations, start=1):
        proxy.fault = each_fails_once("unanswered")
        assert Registry(locate(s3)).promote(each, str).version == version
    assert [entry.version for entry in Registry(locate(s3)).history()] == [2, 1]


@pytest.mark.parametrize("server", ["s3", "sts"])  # The proxy is the endpoint of both.
def test_a_server_that_never_answers_is_asked_once_within_the_limit(proxy, s3, monkeypatch, tmp_path, server):
    if server == "sts":
        (tmp_path / "token").write_text("a made-up token")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/trainer")
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "1")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    over = threading.Event()
    proxy.fault = lambda request: over.wait(30) and "reset"  # A client that waited longer would get an answer.
    with pytest.raises(RlhfError, match="ReadTimeoutError") as raised:
        locate(s3).read("a")
    over.set()
    assert (raised.value.exit_code, [each.method for each in proxy.requests]) == (
        1,
        ["POST" if server == "sts" else "GET"],
    )


@pytest.mark.parametrize("lost", ["the answer", "the answer and the server", "the server after its answer"])
@pytest.mark.parametrize("action", ["promote", "rollback"])
def test_a_change_of_production_that_was_made_is_never_reported_as_failed(proxy, s3, rlhf, monkeypatch, lost, action):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    first, second = model(s3, "first"), model(s3, "second")
    Registry(locate(s3)).promote(evaluation(s3, first), str)
    judged, written = evaluation(s3, second, first), threading.Event()
    if action == "rollback":
        Registry(locate(s3)).promote(judged, str)

    def fault(request):
        if written.is_set():
            return "reset" if "server" in lost else None
        if request.method == "PUT" and request.path.endswith("production.json"):
            written.set()
            return "unanswered" if lost.startswith("the answer") else None
        return None

    proxy.fault = fault
    ended = rlhf(action, "--root", s3, *(["--evaluation", judged.uri] if action == "promote" else []))
    proxy.fault = lambda request: None
    assert Registry(locate(s3)).production.action == action
    assert Registry(locate(s3)).production.version == {"promote": 2, "rollback": 3}[action]
    if lost == "the answer and the server":
        assert (ended.code, "It is not known whether production is now version" in ended.err) == (1, True)
    else:
        assert ended.code == 0, ended.err


@pytest.fixture(params=["container", "instance"])
def credentials_service(request, proxy, monkeypatch):
    """Stands in for a cloud's, on the loopback interface. It answers 503 to as many requests as its `misses` says."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.misses -= 1
            keys = {
                "AccessKeyId": WRITER[0],
                "SecretAccessKey": WRITER[1],
                "Token": "",
                "Expiration": "2999-01-01T00:00:00Z",
            }
            body = b"role" if self.path.endswith(("/token", "credentials/")) else json.dumps(keys).encode()
            self.send_response(503 if server.misses >= 0 else 200)
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        if request.param == "container":
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{address}keys")
            monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        else:
            monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        yield server
        server.shutdown()


def test_a_credentials_service_that_misses_replies_is_waited_for(credentials_service, clock, s3):
    credentials_service.misses = 10
    locate(s3).write("a", b"kept")
    assert (locate(s3).read("a"), clock.now > 0) == (b"kept", True)


def test_a_credentials_service_that_stays_away_is_not_the_users_fault(credentials_service, s3):
    credentials_service.misses = 1000
    with pytest.raises(RlhfError, match="service gave no keys") as raised:
        locate(s3).read("a")
    assert raised.value.exit_code == 1


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (507, "XMinioStorageFull", "the bucket is full"),
        (403, "QuotaExceeded", "the bucket is full"),
        (400, "ExpiredToken", "Renew AWS_SESSION_TOKEN"),
        (403, "RequestTimeTooSkewed", "this machine's clock"),
        (501, "NotImplemented", "conditional writes"),
    ],
)
def test_a_refusal_is_explained_and_not_waited_for(proxy, clock, s3, tmp_path, status, code, message):
    proxy.fault = lambda request: (status, f"<Error><Code>{code}</Code></Error>".encode())
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=f"Cannot write {s3}/a: .*{message}"):
        locate(s3).upload("a", tmp_path / "file")
    assert clock.now == 0


def test_files_go_up_and_come_down_side_by_side(proxy, s3):
    together, met = threading.Barrier(3, timeout=30), set()

    def hold(request):
        if "/model/" in request.path and request.method in {"PUT", "GET"} - met:
            together.wait()
            met.add(request.method)

    folder = folder_with("model/a", s3)
    for name in "bc":
        (folder / "model" / name).write_text(name)
    proxy.fault = hold
    output(s3, "sft", "one").publish(folder, {}).fetch("model/")
    assert {"PUT", "GET"} <= met
