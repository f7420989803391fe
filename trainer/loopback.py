"""Processes that are all on one machine listen only on its loopback interface. torch authenticates no peer."""

import os
import socket
import sys

from torch.distributed import TCPStore  # type: ignore[attr-defined]

LOOPBACK = "127.0.0.1"


def host_store(ip: str) -> TCPStore:
    """A store on a free port of one address. Given no socket, torch listens on every interface.

    A later store of this process on the same port, such as torchrun's, shares its server.
    """
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(
        ip, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def keep_collectives_on_loopback() -> None:
    """It overrides these variables, which a site sets for the jobs that span machines."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
