"""Connects the driver to Ray: to a cluster that it starts, or to the one at `ray_address`."""

import contextlib
import logging
import signal
from collections.abc import Iterator

import ray

from kfp_rlhf.trainer.config.on_policy import OnPolicySettings
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.rl.on_ray import node, pods


@contextlib.contextmanager
def connected(settings: OnPolicySettings) -> Iterator[None]:
    """Disconnecting ends the workers and frees their places, and so does the driver's death."""
    with contextlib.ExitStack() as stack:
        if settings.ray_address:
            _join(settings.ray_address, stack)
        else:
            _connect(stack.enter_context(pods.head(settings)), stack)
        yield


def _join(address: str, stack: contextlib.ExitStack) -> None:
    try:
        if address != "auto":
            # A driver needs a node beside it. This one offers nothing, so no worker comes here.
            ip = node.own_ip(*address.rsplit(":", 1))
            stack.enter_context(node.running(ip, cpus=0, gpus=0, head=address))
        _connect(address, stack)
    except ray.exceptions.AuthenticationError:
        raise InputError(f"The Ray cluster at {address} needs its token. Set {node.TOKEN_VARIABLE} to it.") from None
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise RlhfError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}. "
            f"Check that it is up, and runs Ray {ray.__version__} on this version of Python."
        ) from None


def _connect(address: str, stack: contextlib.ExitStack) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    stack.callback(ray.shutdown)
    ray.init(address, logging_level=logging.ERROR)
    if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray puts in its own.
        signal.signal(signal.SIGTERM, on_sigterm)
