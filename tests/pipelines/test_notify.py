"""The run's last step against a real HTTP server."""

import base64
import contextlib
import http.server
import json
import ssl
import subprocess
import threading

import pytest
from filelock import FileLock

from kfp_rlhf.pipelines.run import notify
from kfp_rlhf.pipelines.run.components import finish_step
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import cache_folder, digest
from kfp_rlhf.trainer.store.runs import Plan, Result, Run, StepRecord
from tests.samples import gate, polite, samples

RESULT = Result(name="desk", run="1", outcome="rejected", reasons=["The stop rate is 0.1, and must be at least 0.5."])


class Hook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/trickle":
            with contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
                while not server.ended.wait(0.02):
                    self.wfile.write(b"a")
            return
        status, location = server.moves.get(self.path, (server.statuses.pop(0) if server.statuses else 200, None))
        self.send_response(status)
        if location:
            self.send_header("Location", location)
        else:
            server.posted.append(json.loads(body))
            server.logins.append(self.headers["Authorization"])
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(notify, "_PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with contextlib.ExitStack() as stack:

        def start(tls=None):
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hook))
            server.posted, server.logins, server.moves, server.ended = [], [], {}, threading.Event()
            server.statuses = []  # The answers to the next notices. Later ones get 200.
            server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            stack.callback(server.ended.set)
            return server

        yield start


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_on_the_same_server_is_followed_with_the_notice(serve, capfd, status):
    hook = serve()
    hook.moves = {"/old": (status, "/older"), "/older": (status, f"{hook.url}/hook")}
    notify.notify(RESULT, f"{hook.url}/old")
    assert [each["text"] for each in hook.posted] == [f"desk: rejected. {RESULT.reasons[0]}"]
    assert capfd.readouterr().err == ""


def test_a_redirect_goes_from_http_to_https_and_never_back(serve, tmp_path, monkeypatch, capfd):
    certificate, key = tmp_path / "crt", tmp_path / "key"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=hook"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    plain, secure = serve(), serve(tls)
    plain.moves, secure.moves = {"/old": (301, f"{secure.url}/hook")}, {"/old": (301, f"{plain.url}/hook")}
    notify.notify(RESULT, f"{plain.url}/old")
    notify.notify(RESULT, f"{secure.url}/old")
    assert (len(plain.posted), len(secure.posted)) == (0, 1)
    assert capfd.readouterr().err.count("The webhook was not told") == 1


@pytest.mark.parametrize("to", ["http://localhost:{own}/hunter2", "http://127.0.0.1:{other}/hunter2", "/hunter2-old"])
def test_a_redirect_to_another_server_or_to_itself_is_reported_as_not_delivered(serve, capfd, to):
    hook, other = serve(), serve()
    hook.moves = {"/hunter2-old": (307, to.format(own=hook.server_port, other=other.server_port))}
    notify.notify(RESULT, f"{hook.url}/hunter2-old")
    said = capfd.readouterr().err
    assert (hook.posted, other.posted, "hunter2" in said) == ([], [], False)
    assert "The webhook was not told the outcome: it redirects" in said


@pytest.mark.parametrize(
    ("statuses", "tries", "problem"), [([503, 429], 3, ""), ([503] * 4, 3, "HTTP 503."), ([404], 1, "HTTP 404.")]
)
def test_a_busy_webhook_gets_three_tries_and_one_that_refuses_gets_one(serve, capfd, statuses, tries, problem):
    hook = serve()
    hook.statuses += statuses
    notify.notify(RESULT, hook.url)
    assert (len(hook.posted), capfd.readouterr().err.partition("outcome: ")[2].strip()) == (tries, problem)


def test_an_answer_that_trickles_in_is_given_up(serve, monkeypatch, capfd):
    monkeypatch.setattr(notify, "_SECONDS_A_TRY", 0.15)
    telling = threading.Thread(target=notify.notify, args=[RESULT, f"{serve().url}/trickle"], daemon=True)
    telling.start()
    telling.join(30)
    assert "it gave no answer in 0.15 s" in capfd.readouterr().err


def test_only_the_addresss_own_password_is_sent_and_a_secrets_newline_is_not(serve, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ann password hunter2")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hook = serve()
    hook.moves = {"/old": (301, f"{hook.url}/hook")}
    notify.notify(RESULT, f"{hook.url}/old")
    monkeypatch.setenv("RLHF_WEBHOOK", hook.url.replace("//", "//me:p%40ss@") + "/old\n")
    notify.notify(RESULT, None)
    assert hook.logins == [None, f"Basic {base64.b64encode(b'me:p@ss').decode()}"]


@pytest.mark.parametrize("failing", ["step", "finish", "both"])
def test_no_errors_text_reaches_the_webhook(serve, tmp_path, monkeypatch, failing):
    def refuse(*_):
        raise InputError("Cannot write jane@example.com.jsonl.")

    hook, run = serve(), Run.of(str(tmp_path), "1")
    run.begin(Plan(steps=[]))
    run.record("start", StepRecord(done=True) if failing == "finish" else StepRecord(error="Row 3 ('I am jane')."))
    if failing != "step":
        monkeypatch.setattr(Run, "end", refuse)
    shown = finish_step(str(tmp_path), "1", "desk", json.dumps({"webhook": hook.url})).pages["summary"]
    [notice] = hook.posted
    assert "jane" in shown
    assert "jane" not in json.dumps(notice)
    assert notice["outcome"] == "failed"
    assert ("step start" in notice["text"], "step finish" in notice["text"]) == (failing != "finish", failing != "step")


def test_a_slices_value_does_not_reach_the_webhook(serve):
    rows = samples(
        candidate=lambda n: polite(n) if n % 5 else "",
        more=lambda n: {"columns": {"by": "tom" if n % 5 else "a=b: jane"}},
    )
    hook, reasons = serve(), gate(rows, slice_by=["by"])["reasons"]
    notify.notify(RESULT.model_copy(update={"reasons": reasons}), hook.url)
    assert "jane" in reasons[-1]
    assert "jane" not in json.dumps(hook.posted)
    assert hook.posted[0]["reasons"][-1].startswith("In the slice by=: The ")


def test_a_run_that_another_blocks_says_so(serve, tmp_path, rlhf):
    hook = serve()
    with FileLock(cache_folder() / "locks" / digest(str(tmp_path))):
        ended = rlhf("run", "smoke", "--root", tmp_path, "--set", f"notify.webhook={hook.url}", "--json")
    [notice] = hook.posted
    assert (ended.code, json.loads(ended.out)["outcome"]) == (1, "failed")
    assert notice["text"] == f"smoke: failed. Another `rlhf run` on this machine is still working under {tmp_path}."


def test_a_run_that_cannot_start_says_so_without_the_cause(serve, tmp_path, rlhf, monkeypatch):
    def refuse(_):
        raise InputError("Install the extra.")

    hook = serve()
    monkeypatch.setattr("kfp_rlhf.pipelines.backends.local.require_extras", refuse)
    assert rlhf("run", "smoke", "--root", tmp_path, "--set", f"notify.webhook={hook.url}").code == 2
    assert hook.posted[0]["reasons"] == ["The step start failed with exit code 2. The log has the cause."]
