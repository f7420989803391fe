"""A stand-in for the Hugging Face hub on the loopback interface, which can fail in the ways that the hub does."""

import hashlib
import http.server
import json
import re
import socket
import struct
import threading
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem

ROUTE = re.compile(
    r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
)


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.requests = {}, {}, []
        self.faults, self.closed = [], threading.Event()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def push(self, name, files, ref="main"):
        """Makes a commit of a folder, or of a mapping from names to text, and gives its hash."""
        if isinstance(files, dict):
            files = {path: text.encode() for path, text in files.items()}
        else:
            files = {str(file.relative_to(files)): file.read_bytes() for file in Path(files).rglob("*.*")}
        commit = hashlib.sha1(f"{len(self.commits)} {name}".encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault(name, {}).update({ref: commit, commit: commit})
        return commit

    def fail(self, pattern, fault, times=10**6):
        """For requests like `GET /path`. A fault is a status, `reset`, `hang`, `cut`, `stall` or `page`."""
        self.faults.append([pattern, fault, times])

    def fault_for(self, request):
        self.requests.append(request)
        for entry in self.faults:
            if entry[2] and re.search(entry[0], request):
                entry[2] -= 1
                return entry[1]
        return None

    def handle_error(self, request, client_address):
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        self.fault = self.server.fault_for(f"{self.command} {urlsplit(self.path).path}")
        if self.fault == "hang":
            return self.server.closed.wait()
        if self.fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.connection.close()
        if self.fault == "page":
            return self.answer(b"<html>Back soon</html>")
        if isinstance(self.fault, int):
            return self.answer(status=self.fault)

        route = ROUTE.fullmatch(urlsplit(self.path).path)
        if not route or route[1] not in self.server.refs:
            return self.answer(status=404, error="RepoNotFound")
        name, action, revision, path = (unquote(part or "") for part in route.groups())
        if not (commit := self.server.refs[name].get(revision or "main")):
            return self.answer(status=404, error="RevisionNotFound")
        files = self.server.commits[commit]
        if action == "resolve" and path in files:
            return self.answer(files[path], commit)
        if path:
            return self.answer(b"", commit, 404, "EntryNotFound")
        if action in ("tree", "paths-info"):
            names = [each for each in files if each in form.get("paths", files)]
            listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": commit} for each in names]
            return self.answer(json.dumps(listing).encode())
        return self.answer(json.dumps({"id": name, "sha": commit}).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, body=b"", commit="", status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest()[:40])
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault in ("cut", "stall") else body)
        if self.fault == "stall":
            self.server.closed.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The libraries in this process are online, at an empty hub and with an empty cache."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        constants = {
            "ENDPOINT": server.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        for name, value in {
            "HF_ENDPOINT": server.endpoint,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "datasets-cache",
            "HUB_DATASETS_URL": server.endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "S3_DATASETS_BUCKET_PREFIX": f"{server.endpoint}/counter",
        }.items():
            monkeypatch.setattr(f"datasets.config.{name}", value)
        monkeypatch.setattr("kfp_rlhf.trainer.data.hub._downloads", lambda: tmp_path / "downloads")
        HfFileSystem.clear_instance_cache()
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        yield server
        server.closed.set()
        server.shutdown()
