"""A real Kubernetes of one node, with S3, that can reach nothing: `python -m tests.local_cluster up|down FOLDER`.

All that it writes is in the folder. tests/README.md says what it needs.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.cluster.client import eventually
from tests.local_cluster import images, sandbox, servers
from tests.s3_server import TOOLS

FIRST_PROCESS = "first-process.json"  # It also marks the folder as ours.


def up(folder):
    if _first_process(folder):
        return
    if os.geteuid():
        sys.exit("The cluster needs root, to map the user IDs that its pods run as.")
    if missing := servers.missing():
        sys.exit(f"The cluster needs {', '.join(missing)}. tests/README.md says where to get them.")
    down(folder)
    folder.mkdir(mode=0o700)
    (folder / FIRST_PROCESS).write_text("null")
    listeners = sandbox.listen([servers.API_PORT, servers.S3_PORT])
    commands = servers.configure(folder, {port: each.getsockname()[1] for port, each in listeners.items()})
    first = sandbox.start(folder, commands, listeners)
    (folder / FIRST_PROCESS).write_text(json.dumps([first.pid, _birth(first.pid)]))
    eventually(lambda: _is_ready(folder), f"the node. The logs are in {folder}", seconds=300)
    images.load_pause(folder)


def down(folder):
    if not folder.exists():
        return
    if not (folder / FIRST_PROCESS).exists():
        sys.exit(f"{folder} is not a cluster's folder. Name another in CLUSTER.")
    if first := _first_process(folder):
        first.kill()  # The kernel ends every other process of its namespace, and with them its mounts and its network.
        first.wait()
    shutil.rmtree(folder)


def _first_process(folder):
    """None unless it runs. Its time of birth tells it from a later process with the same ID."""
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        match json.loads((folder / FIRST_PROCESS).read_text()):
            case [pid, born] if _birth(pid) == born:
                return psutil.Process(pid)
    return None


def _birth(pid):
    """In ticks since this boot, which no change of the clock moves."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return [Path("/proc/sys/kernel/random/boot_id").read_text(), ticks]


def _is_ready(folder):
    if not _first_process(folder):
        sys.exit(f"The cluster has stopped. The logs are in {folder}.\n{(folder / 'sandbox.log').read_text()}")
    command = [TOOLS / "kubectl", "--kubeconfig", folder / "kubeconfig", "--cache-dir", folder / "kubectl", "wait"]
    return (
        subprocess.run([*command, "--for=condition=Ready", f"node/{sandbox.NODE}"], capture_output=True).returncode == 0
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("images", nargs="*")
    parser.add_argument("--engine", default="buildah", help="What holds the images.")
    given = parser.parse_intermixed_args()
    if given.action == "down":
        down(given.folder)
    else:
        up(given.folder)
        for image in given.images:
            images.load(given.folder, given.engine, image)
        print(f"The cluster is up. To use it: . {given.folder}/env")
