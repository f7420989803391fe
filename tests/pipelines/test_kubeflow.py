# ruff: noqa: F811  (A test's argument names an imported fixture.)
import json
import shutil
import socket
import ssl
import subprocess
import sys

import pytest
import requests

from kfp_rlhf.pipelines.backends import kubeflow
from tests.kfp_server import ROOT, kfp, recipe, rlhf, serve  # noqa: F401


@pytest.fixture(autouse=True)
def _fast_polls(monkeypatch):
    monkeypatch.setattr(kubeflow, "POLL_SECONDS", 0.001)


def play(kfp, *states):
    kfp.before["GetRun"] += [lambda state=state: kfp.runs[-1].update(state=state) for state in states]


@pytest.mark.parametrize(
    ("method", "path", "request_", "fault"),
    [
        ("GET", "jobs", {}, "no operation"),
        ("PUT", "runs", {}, "no operation"),
        ("GET", "runs", {"params": {"pagesize": 1}}, "unknown parameters"),
        ("GET", "runs", {"params": {"page_size": "many"}}, "integer"),
        ("GET", "runs", {"params": {"filter": '{"predicates": [{"operation": "LIKE"}]}'}}, "LIKE"),
        ("DELETE", "recurringruns/1", {"params": {"propagation_policy": "KEEP"}}, "KEEP"),
        ("POST", "runs", {}, "missing parameters"),
        ("POST", "runs", {"json": {"runtime_config": {"params": {}}}}, "params"),
        ("POST", "recurringruns", {"json": {"mode": "ENABLED"}}, "ENABLED"),
        ("POST", "recurringruns", {"json": {"no_catchup": "yes"}}, "boolean"),
        ("POST", "pipelines/upload_version", {"files": {"file": b""}}, "unknown parameters"),
    ],
)
def test_the_stub_catches_a_request_that_breaks_the_schema(kfp, method, path, request_, fault):
    with requests.Session() as session:
        session.trust_env = False
        assert session.request(method, f"{kfp.url}/apis/v2beta1/{path}", **request_).status_code == 400
    violation = kfp.violations.pop().partition(": ")[2]
    assert violation.startswith("SchemaError")
    assert fault in violation


def test_upload_makes_a_version_only_for_a_change(kfp, rlhf, recipe):
    changes = [[], [], ["--set", "sft.lr=2e-5"], []]
    first, again, changed, back = (json.loads(rlhf("upload", *recipe(), *each, "--json").out) for each in changes)
    assert first["created"]
    assert changed["created"]
    assert again == back == first | {"created": False}
    assert [pipeline["name"] for pipeline in kfp.pipelines] == ["support"]
    assert [version["name"] for version in kfp.versions] == [first["version"], changed["version"]]
    assert kfp.versions[0]["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]["root"]["defaultValue"] == ROOT


def test_upload_needs_no_root(kfp, rlhf, recipe):
    assert rlhf("upload", recipe()[0]).out.startswith(f"Uploaded {kfp.versions[0]['name']}: {kfp.url}/#/pipelines/")


def test_the_loser_of_a_race_uses_what_the_winner_made(kfp, rlhf, recipe):
    rlhf("submit", *recipe())
    made = {"CreatePipeline": kfp.pipelines, "UploadPipelineVersion": kfp.versions, "CreateExperiment": kfp.experiments}
    for operation, records in made.items():
        winner = records.pop()  # Appears between the loser's look and its request.
        kfp.before[operation].append(lambda records=records, winner=winner: records.append(winner))
    rlhf("submit", *recipe())
    assert [(kfp.operations.count(operation), len(records)) for operation, records in made.items()] == [(2, 1)] * 3
    assert kfp.runs[0]["pipeline_version_reference"] == kfp.runs[1]["pipeline_version_reference"]


def test_submit_starts_the_uploaded_version_and_prints_only_its_link(kfp, rlhf, recipe, monkeypatch):
    monkeypatch.delenv("KF_PIPELINES_ENDPOINT")
    output = rlhf("submit", *recipe(), "--host", f"{kfp.url}/")
    (run,) = kfp.runs
    assert output.out == f"{kfp.url}/#/runs/details/{run['run_id']}\n"
    assert len(output.err.splitlines()) == 1
    assert run["pipeline_version_reference"]["pipeline_version_id"] == kfp.versions[0]["pipeline_version_id"]
    assert (run["service_account"], kfp.experiments[0]["display_name"]) == ("pipeline-runner", "support")


def test_submit_works_in_a_profile_and_follows_a_replaced_token(kfp, rlhf, recipe, tmp_path):
    def replace_token():
        file.write_text("secret-2\n")
        kfp.before["GetRun"].insert(0, lambda: setattr(kfp, "token", "secret-2"))

    kfp.profile, kfp.token, file = "team", "secret-1", tmp_path / "token"
    file.write_text("secret-1\n")
    kfp.before["CreateRun"].append(replace_token)
    play(kfp, "SUCCEEDED")
    flags = ["--namespace", "team", "--token-file", file, "--experiment", "trials", "--service-account", "editor"]
    output = rlhf("submit", *recipe(), *flags, "--wait", "--json")
    assert json.loads(output.out)["state"] == "SUCCEEDED"
    assert "secret" not in output.out + output.err
    assert kfp.pipelines[0]["namespace"] == kfp.experiments[0]["namespace"] == "team"
    assert (kfp.runs[0]["service_account"], kfp.experiments[0]["display_name"]) == ("editor", "trials")


def test_a_root_that_the_cluster_cannot_reach_is_refused_before_any_request(kfp, rlhf, recipe, tmp_path):
    rlhf("submit", recipe()[0], "--root", tmp_path, code=2)
    assert kfp.operations == []


def test_a_short_outage_does_not_end_the_wait(kfp, rlhf, recipe):
    play(kfp, "RUNNING")
    kfp.fail("GetRun", 503, times=3)
    play(kfp, "SUCCEEDED")
    assert rlhf("submit", *recipe(), "--wait").err.count("Still waiting") == 1


def test_a_long_outage_ends_the_wait(kfp, rlhf, recipe, monkeypatch):
    monkeypatch.setattr(kubeflow, "OUTAGE_SECONDS", 0.02)
    kfp.fail("GetRun", 503, times=1000)
    assert "may still be going on" in rlhf("submit", *recipe(), "--wait", code=1).err


@pytest.mark.parametrize("end", ["FAILED", "CANCELED"])
def test_a_run_that_does_not_succeed_exits_with_1(kfp, rlhf, recipe, end):
    play(kfp, "RUNNING", "CANCELING", end)
    output = rlhf("submit", *recipe(), "--wait", "--json", code=1)
    assert json.loads(output.out)["state"] == end
    assert f"Error: The run ended as {end}" in output.err


@pytest.mark.parametrize(("state", "code"), [("FAILED", 1), ("SUCCEEDED", 0)])
def test_so_does_one_whose_last_step_fails_in_the_end_though_kfp_calls_it_a_success(kfp, rlhf, recipe, state, code):
    states = {"exit-handler-1.onExit": state, "exit-handler-1.onExit(0)": "FAILED", "finish": "FAILED"}
    details = {"task_details": [{"display_name": name, "state": each} for name, each in states.items()]}
    kfp.before["GetRun"].append(lambda: kfp.runs[-1].update(state="SUCCEEDED", run_details=details))
    assert ("finish, failed" in rlhf("submit", *recipe(), "--wait", code=code).err) == bool(code)


def test_a_run_that_succeeds_before_its_last_steps_state_is_stored_is_asked_again(kfp, rlhf, recipe):
    def stored(state):
        details = {"task_details": [{"display_name": "exit-handler-1.onExit", "state": state}]}
        return lambda: kfp.runs[-1].update(state="SUCCEEDED", run_details=details)

    kfp.before["GetRun"] += [stored("RUNNING"), stored("RUNNING"), stored("FAILED")]
    assert "finish, failed" in rlhf("submit", *recipe(), "--wait", code=1).err


def test_a_timeout_leaves_the_run_going(kfp, rlhf, recipe):
    assert "It goes on" in rlhf("submit", *recipe(), "--wait", "--timeout", 0.02, code=1).err
    assert kfp.runs[0]["state"] == "PENDING"


def test_ctrl_c_says_that_the_run_goes_on(kfp, rlhf, recipe, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(kubeflow, "wait", interrupt)
    error = rlhf("submit", *recipe(), "--wait", code=130).err
    assert f"The run goes on, and you can stop it at {kfp.url}/#/runs/details/" in error
    assert "resumes" not in error


@pytest.mark.parametrize(
    ("token", "flags", "words"),
    [
        ("secret", [], "multi-user mode. Name your profile's namespace"),
        ("old-secret", ["--namespace", "team"], "does not know who you are"),
        ("secret", ["--namespace", "other"], "no rights in namespace other"),
        ("secret\nsecret", ["--namespace", "team"], "RLHF_KFP_TOKEN must hold the credential alone"),
        ("secret", ["--token-file", "absent"], "Cannot read absent"),
        ("secret", ["--ca-file", "absent"], "--ca-file absent"),
        ("secret", ["--host", "127.0.0.1:8080"], "is not an address"),
        ("secret", ["--host", "http://me:secret@127.0.0.1"], "holds credentials"),
    ],
)
def test_a_refusal_is_one_line_without_the_token(kfp, rlhf, monkeypatch, token, flags, words):
    kfp.profile, kfp.token = "team", "secret"
    monkeypatch.setenv("RLHF_KFP_TOKEN", token)
    (line,) = rlhf("schedule", "list", *flags, code=2).err.splitlines()
    assert words in line
    assert "secret" not in line


@pytest.mark.parametrize(
    ("status", "words"), [(200, "logging in"), (302, "logging in"), (403, "denies access"), (404, "/pipeline")]
)
def test_a_web_page_is_not_taken_for_an_answer(kfp, rlhf, recipe, status, words):
    kfp.page = status, "<html>Sign in</html>"
    (line,) = rlhf("upload", *recipe(), code=2).err.splitlines()
    assert words in line


def test_with_no_host_nothing_is_guessed(kfp, rlhf, recipe, monkeypatch):
    monkeypatch.delenv("KF_PIPELINES_ENDPOINT")
    monkeypatch.setattr("requests.Session.send", lambda *_, **__: pytest.fail("It made a request."))
    assert "--host URL" in rlhf("upload", *recipe(), code=2).err


def test_an_unreachable_server_exits_with_1(kfp, rlhf, recipe):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        (line,) = rlhf("upload", *recipe(), "--host", host, code=1).err.splitlines()
    assert line.startswith(f"Error: Cannot reach {host}")
    assert "refused" in line


def test_credentials_come_from_the_user_and_never_from_other_programs_files(kfp, rlhf, tmp_path, monkeypatch):
    (tmp_path / ".config" / "kfp").mkdir(parents=True)
    (tmp_path / ".config" / "kfp" / "context.json").write_text('{"client_authentication_cookie": "other=host"}')
    (tmp_path / ".netrc").write_text("default login ann password hunter2")
    monkeypatch.setenv("HOME", str(tmp_path))
    rlhf("schedule", "list")
    assert {(headers["Cookie"], headers["Authorization"]) for headers in kfp.headers} == {(None, None)}
    monkeypatch.setenv("RLHF_KFP_COOKIES", "session=abc")
    rlhf("schedule", "list")
    assert kfp.headers[-1]["Cookie"] == "session=abc"


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_private_authority_is_trusted_only_when_named(kfp, rlhf, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=stub"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serve(kfp, tls) as host:
        assert "--ca-file" in rlhf("schedule", "list", "--host", host, code=2).err
        assert rlhf("schedule", "list", "--host", host, "--ca-file", certificate, "--json").out == "[]\n"


def test_the_commands_load_without_the_sdk():
    code = "import sys, kfp_rlhf.pipelines.cli.schedule; print(*{'kfp', 'kfp_server_api', 'hera'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
