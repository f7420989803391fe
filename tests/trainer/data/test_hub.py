"""The real `datasets` and `huggingface_hub`, against a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

pytestmark = pytest.mark.slow

OLD, NEW = "a" * 40, "b" * 40
REVISIONS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}
CARD = """---
configs:
- {config_name: short, default: true, data_files: [{split: train, path: train-*.csv}, {split: test, path: test.csv}]}
- {config_name: long, data_files: [{split: extra, path: long.csv}]}
---
"""
FIRST = {"README.md": CARD, "train-0.csv": "prompt\n007\n", "test.csv": "prompt\nTest\n", "long.csv": "prompt\nLong\n"}
COMMITS = {OLD: FIRST, NEW: {**FIRST, "train-1.csv": "prompt\nNA\n"}}
ROUTE = re.compile(r"(?:/api)?/datasets/team/data(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?")


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if "/team/busy" in self.path:
            return self.answer("", status=503)
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route:
            return self.answer("", status=404, error="RepoNotFound")
        action, revision, path = route.groups()
        if not (commit := REVISIONS.get(revision or "main")):
            return self.answer("", status=404, error="RevisionNotFound")
        files = COMMITS[commit]
        if action == "resolve" and path in files:
            return self.answer(files[path], commit)
        if path:
            return self.answer("", commit, 404, "EntryNotFound")
        if action in ("tree", "paths-info"):
            names = [name for name in files if name in form.get("paths", files)]
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in names]
            return self.answer(json.dumps(listing))
        return self.answer(json.dumps({"id": "team/data", "sha": commit}))

    do_HEAD = do_POST = do_GET

    def answer(self, text, commit="", status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("ETag", hashlib.sha256(text.encode()).hexdigest()[:40])
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())


# The libraries read their endpoint when they are imported, so they get a process of their own.
CLIENT = """
import json, sys
from kfp_rlhf.trainer.data.clean import read_rows
from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import RlhfError

for uri in sys.argv[1:]:
    try:
        source = open_source(uri)
        prompts = [row.record["prompt"][0]["content"] for row in read_rows(source, "prompts")]
    except RlhfError as error:
        print(json.dumps({"exit_code": error.exit_code, "message": str(error)}))
    else:
        print(json.dumps({"uri": source.uri, "content": source.content, "prompts": prompts}))
"""
READABLE = {
    "hf://team/data": (f"revision={NEW}", f"revision:{NEW}", ["007", "NA"]),
    "hf://team/data?revision=v1": (f"revision={OLD}", f"revision:{OLD}", ["007"]),
    "hf://team/data?split=test": (f"split=test&revision={NEW}", f"revision:{NEW} split:test", ["Test"]),
    "hf://team/data?config=long": (f"config=long&revision={NEW}", f"revision:{NEW} config:long", ["Long"]),
}
UNREADABLE = {
    "hf://team/absent": (2, "Check the name"),
    "hf://team/data?revision=v9": (2, "no such revision"),
    "hf://team/data?split=tst": (2, "Did you mean 'test'"),
    "hf://team/data?config=medium": (2, "'medium' not found"),
    "hf://team/busy": (1, "503"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    home, uris = tmp_path_factory.mktemp("hub"), [*READABLE, *UNREADABLE]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = {
            "HOME": str(home),
            "RLHF_CACHE": os.environ["RLHF_CACHE"],
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "stand-in",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        try:
            output = subprocess.check_output([sys.executable, "-c", CLIENT, *uris], cwd=home, env=environment)
        finally:
            server.shutdown()
    return dict(zip(uris, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.parametrize("uri", READABLE)
def test_a_split_is_pinned_to_its_commit_and_read_as_typed(results, uri):
    query, content, prompts = READABLE[uri]
    assert results[uri] == {"uri": f"hf://team/data?{query}", "content": content, "prompts": prompts}


@pytest.mark.parametrize("uri", UNREADABLE)
def test_what_the_hub_cannot_give_is_explained(results, uri):
    exit_code, cause = UNREADABLE[uri]
    assert results[uri]["exit_code"] == exit_code
    assert uri in results[uri]["message"]
    assert cause in results[uri]["message"]
