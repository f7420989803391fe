"""Puts images on the node, which can reach no registry."""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import urllib.parse
from pathlib import Path

SOCKET = "containerd.sock"
PAUSE = "localhost/pause:busybox"  # It holds each pod's namespaces open.


def load(folder, engine, image):
    is_buildah = Path(engine).name == "buildah"
    inspect = ["inspect", "--type=image", "--format={{.FromImageID}}" if is_buildah else "--format={{.Id}}", image]
    if not (found := subprocess.run([engine, *inspect], stdout=subprocess.PIPE, text=True).stdout.strip()):
        sys.exit(f"{engine} has no image {image}. `make images` builds it.")
    loaded = folder / f"image-{urllib.parse.quote(image, safe='')}"  # Holds its ID, which the export does not keep.
    if loaded.exists() and loaded.read_text() == found:
        return
    print(f"Loading {image}.", flush=True)
    export = ["push", "--quiet", image, f"docker-archive:/dev/stdout:{image}"] if is_buildah else ["save", image]
    with subprocess.Popen([engine, *export], stdout=subprocess.PIPE) as archive:
        _import(folder, stdin=archive.stdout)
    loaded.write_text(found)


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
    _import(folder, input=_tar(described | {"layer.tar": layer}))


def _import(folder, **archive):
    command = ["ctr", "--address", folder / SOCKET, "--namespace", "k8s.io", "images", "import", "-"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **archive)


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
