"""Puts images on the node, which can reach no registry."""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

SOCKET = "containerd.sock"
PAUSE = "localhost/pause:busybox"  # It holds each pod's namespaces open.


def load(folder, engine, image):
    is_buildah = Path(engine).name == "buildah"
    inspect = ["inspect", "--type=image", "--format={{.FromImageID}}" if is_buildah else "--format={{.Id}}", image]
    if not (found := subprocess.run([engine, *inspect], stdout=subprocess.PIPE, text=True).stdout.strip()):
        sys.exit(f"{engine} has no image {image}. `make images` builds it.")
    if found.removeprefix("sha256:") in _ctr(folder, "list", "--quiet"):
        return
    print(f"Loading {image}.", flush=True)
    export = ["push", "--quiet", image, f"docker-archive:/dev/stdout:{image}"] if is_buildah else ["save", image]
    with subprocess.Popen([engine, *export], stdout=subprocess.PIPE) as archive:
        _ctr(folder, "import", "-", stdin=archive.stdout)


def load_pause(folder):
    program = Path(shutil.which("busybox")).read_bytes()
    layer = _tar({f"bin/{name}": program for name in ("sh", "sleep")})
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/bin/sh", "-c", "trap exit TERM; sleep inf & wait"], "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [PAUSE], "Layers": ["layer.tar"]}]
    described = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    _ctr(folder, "import", "-", input=_tar(described | {"layer.tar": layer}))


def _ctr(folder, *arguments, **archive):
    command = ["ctr", "--address", folder / SOCKET, "--namespace", "k8s.io", "images", *arguments]
    return subprocess.check_output(command, **archive).decode()


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
