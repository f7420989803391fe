"""A Ray node that lives and dies with this process. No other module uses Ray's internals."""

import contextlib
import functools
import ipaddress
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ray._private import node, ray_constants, services
from ray._private.parameter import RayParams

TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
_OBJECT_STORE_BYTES = 2**29  # It holds rollouts, never weights. By default Ray takes 30% of the memory.

if sys.platform == "linux":  # Elsewhere, Ray needs its processes in our group to end them when we die.
    # torchrun sends SIGTERM to a whole process group, and a stage that then saves needs its node.
    vars(services)["ConsolePopen"] = functools.partial(subprocess.Popen, process_group=0)


class Node(NamedTuple):
    head: str  # HOST:PORT
    is_alive: Callable[[], bool]


class _NodeWithoutApiServer(node.Node):
    def start_api_server(self, **_: Any) -> None:
        """Even with the dashboard and usage statistics off, that server asks the clouds' metadata services."""


@contextlib.contextmanager
def running(ip: str, cpus: int, gpus: int | None = None, head: str | None = None) -> Iterator[Node]:
    """A node that joins `head`, or is the head. By default it offers all of this machine's GPUs."""
    # Ray takes a loopback address to mean the machine's public one, unless it is told that there is one machine.
    ray_constants.ENABLE_RAY_CLUSTER = not ipaddress.ip_address(ip).is_loopback
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = str(int(ray_constants.ENABLE_RAY_CLUSTER))
    # By default a worker has one thread, and gives way to any other work on the machine.
    workers = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // max(1, cpus))), "RAY_worker_niceness": "0"}
    parameters = RayParams(
        gcs_address=head,
        node_ip_address=ip,
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # Looking for those would ask a metadata service too.
        object_store_memory=_OBJECT_STORE_BYTES,
        dashboard_agent_listen_port=0,
        no_monitor=True,
        env_vars={name: os.environ.get(name, value) for name, value in workers.items()},
    )
    started = _NodeWithoutApiServer(parameters, head=head is None, shutdown_at_exit=False)
    try:
        yield Node(started.address, started.remaining_processes_alive)
    finally:
        started.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


def own_ip(host: str, port: int | str) -> str:
    """This machine's address, as a server that listens there sees it."""
    with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
        return str(connection.getsockname()[0])
