"""`rlhf run` with a source's key and a webhook in its recipe."""

import functools
import http.server
import json
import subprocess
import threading

import pytest

from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import InputError
from tests import tiny


@pytest.mark.slow
def test_a_local_run_uses_its_secrets_and_neither_lists_nor_stores_them(rlhf, tmp_path, monkeypatch):
    requests, commands, popen = [], [], subprocess.Popen.__init__

    class Server(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            requests.append(f"{self.command} {self.path}")

    def watch(process, command, *arguments, **options):
        commands.append(str(command))
        popen(process, command, *arguments, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", watch)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tiny.write_rows(tmp_path / "a.jsonl", tiny.conversations(20))
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Server, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        recipe = {"data": {"instructions": f"{host}/a.jsonl?x=hunter2"}, "notify": {"webhook": f"{host}/hunter2"}}
        (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"cluster": {"env": {"RAY_AUTH_TOKEN": "hunter2"}}}))
        ended = rlhf("run", tmp_path / "r.yaml", "--root", tmp_path / "root")
        server.shutdown()

    assert (ended.code, set(requests)) == (0, {"GET /a.jsonl?x=hunter2", "POST /hunter2"}), ended.err
    assert any("kfp_rlhf.trainer" in command for command in commands)
    assert "hunter2" not in "".join([*commands, ended.out, ended.err])
    assert [path for path in (tmp_path / "root").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


def test_a_variable_that_holds_no_web_address_is_refused_and_not_quoted(monkeypatch):
    monkeypatch.setenv("CHATS", "hunter2")
    with pytest.raises(InputError, match="env://CHATS needs a variable") as raised:
        open_source("env://CHATS")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("override", ["cluster.env={HF_TOKEN: hunter2", "notfy.webhook=http://h/hunter2", "a:hunter2"])
def test_a_mistake_in_an_override_is_explained_without_its_value(rlhf, override):
    ended = rlhf("check", "smoke", "--set", override)
    assert (ended.code, "hunter2" in ended.err) == (2, False)


def test_a_key_in_the_path_of_a_variables_address_is_neither_said_nor_stored(rlhf, tmp_path, monkeypatch):
    class Server(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "hunter2.tsv").write_text("prompt\tcompletion\nhello\tgood\nblank\t\n" + "a\tb\n" * 9)
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Server, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for path, code in (("hunter2/absent", 2), ("hunter2.tsv", 0)):
            monkeypatch.setenv("CHATS", f"http://127.0.0.1:{server.server_port}/{path}")
            ended = rlhf("prepare", "--instructions", "env://CHATS", "--output", tmp_path / "out")
            assert (ended.code, "env://CHATS" in ended.err, "hunter2" in ended.err) == (code, True, False), ended.err
        server.shutdown()
    assert not [file for file in (tmp_path / "out").glob("*.json*") if b"hunter2" in file.read_bytes()]
