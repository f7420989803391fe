"""Real S3 servers on the loopback interface."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"
WRITER, READER = ("writer", "writer-secret"), ("reader", "reader-secret")


def find_program(name):
    """A program that `make test` installs. Without it a test skips, and in CI it fails."""
    program = shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        reason = f"`{name}` is not installed: `make test` installs it, given micromamba or conda"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return program


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@dataclass
class S3Server:
    endpoint: str

    def environment(self, keys=WRITER):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": keys[0], "AWS_SECRET_ACCESS_KEY": keys[1]}

    def client(self):
        return boto3.Session().client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=WRITER[0],
            aws_secret_access_key=WRITER[1],
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}, read_timeout=60),
        )


@contextlib.contextmanager
def seaweedfs(folder):
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": actions}
        for (name, secret), actions in ((WRITER, ["Admin", "Read", "Write", "List"]), (READER, ["Read", "List"]))
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 1000,
        "s3": "true",
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
    }
    command = [find_program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
    with _serving(command, ports["s3.port"], folder) as server:
        yield server


@contextlib.contextmanager
def minio(folder):
    [port] = free_ports(1)
    keys = {"MINIO_ROOT_USER": WRITER[0], "MINIO_ROOT_PASSWORD": WRITER[1]}
    environment = {"HOME": str(folder), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", **keys}
    command = [find_program("minio"), "server", folder / "data", "--address", f"127.0.0.1:{port}"]
    with _serving(command, port, folder, environment) as server:
        yield server


@contextlib.contextmanager
def _serving(command, port, folder, environment=None):
    server = S3Server(f"http://127.0.0.1:{port}")
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)
    try:
        _wait_until_ready(server, process, folder / "log")
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_until_ready(server, process, log):
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(Exception):
            client = server.client()
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="tests")
            client.put_object(Bucket="tests", Key="ready", Body=b"yes" * 1000)
            return
        time.sleep(0.2)
    pytest.fail(f"The S3 server did not start:\n{log.read_text()[-2000:]}")
