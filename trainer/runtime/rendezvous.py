"""The store in which ranks meet. It listens on one address only, because torch authenticates no peer."""

import socket

from torch.distributed import TCPStore  # type: ignore[attr-defined]


def host_store(ip: str) -> TCPStore:
    """A store on a free port of one address. Given no socket, torch listens on every interface.

    A later store of this process on the same port, such as torchrun's, shares its server.
    """
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(
        ip, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
