"""Runs servers in user, mount, network, PID, UTS and IPC namespaces of their own.

The network has no link to the machine's. The only way in is by sockets on the machine's 127.0.0.1, which are opened
before the namespaces are, and handed to their first process. That process is this file.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

NODE = "local"
BRIDGE, NODE_IP, POD_RANGE, SERVICE_RANGE = "pods", "10.244.0.1", "10.244.0.0/24", "10.96.0.0/16"

# Root here is the machine's root, to whom /proc/sys and the cgroups are open. The kubelet would write to both.
_SETUP = f"""
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
for place in /proc/sys $(findmnt --submounts --raw --noheadings --output TARGET /sys); do
    mount -o remount,bind,ro "$place"
done
for place in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$place"; done
mount --make-rshared /
hostname {NODE}
ip link set lo up
ip link add {BRIDGE} address 02:00:00:00:00:01 type bridge
ip address add {NODE_IP}/24 dev {BRIDGE}
ip link set {BRIDGE} up
ip route add {SERVICE_RANGE} dev {BRIDGE}
echo 1 > /proc/sys/net/ipv4/ip_forward
"""


def listen(ports):
    """For each port inside, a socket of the machine that will lead to it."""
    return {port: socket.create_server(("127.0.0.1", 0)) for port in ports}


def start(folder, commands, listeners):
    """`commands` gives each server's command by the name of its log. Returns the first process."""
    descriptors = {port: each.fileno() for port, each in listeners.items()}
    (folder / "sandbox.json").write_text(json.dumps([commands, descriptors], default=str))
    namespaces = ["--user", "--mount", "--net", "--pid", "--uts", "--ipc", "--fork", "--mount-proc"]
    # A program has root's capabilities only if it starts after the IDs are mapped, so a shell waits for that.
    once_mapped = ["sh", "-c", 'echo && read -r mapped && exec "$@" >&2', "sh"]
    with (folder / "sandbox.log").open("w") as log:
        outer = subprocess.Popen(
            ["unshare", *namespaces, *once_mapped, sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "HOME": str(folder)},
            pass_fds=list(descriptors.values()),
            start_new_session=True,
        )
    if not outer.stdout.readline():
        sys.exit(f"The cluster cannot have namespaces of its own: {(folder / 'sandbox.log').read_text()}")
    for ids in ("uid_map", "gid_map"):
        Path(f"/proc/{outer.pid}/{ids}").write_text("0 0 65536")
    os.write(outer.stdin.fileno(), b"\n")
    return psutil.Process(outer.pid).children()[0]


def _first_process():
    commands, descriptors = json.loads(Path("sandbox.json").read_text())
    subprocess.run(["sh", "-euc", _SETUP], check=True)
    for port, descriptor in descriptors.items():
        threading.Thread(target=_relay, args=[socket.socket(fileno=descriptor), int(port)], daemon=True).start()
    running = dict(_spawn(name, command) for name, command in commands.items())
    # Every orphan is this process's child. A server that started before the ones it needs gets another turn.
    while True:
        if server := running.pop(os.wait()[0], None):
            time.sleep(1)
            running.update([_spawn(server[0], commands[server[0]])])


def _spawn(name, command):
    with Path(f"{name}.log").open("a") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    return process.pid, (name, process)


def _relay(listener, port):
    while True:
        threading.Thread(target=_connect, args=[listener.accept()[0], port], daemon=True).start()


def _connect(outside, port):
    with outside, contextlib.suppress(OSError), socket.create_connection((NODE_IP, port)) as inside:
        upward = threading.Thread(target=_copy, args=[outside, inside])
        upward.start()
        _copy(inside, outside)
        upward.join()


def _copy(source, target):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    _first_process()
