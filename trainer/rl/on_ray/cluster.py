"""Connects the driver to Ray: to a cluster that it starts, or to the one at `ray_address`.

A job's pods form one cluster. They meet in torchrun's store, so Ray needs no port or name of its own.
"""

import contextlib
import logging
import math
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import ray
from torch.distributed import DistStoreError, PrefixStore, TCPStore  # type: ignore[attr-defined]

from kfp_rlhf.trainer.config import OnPolicySettings, StageSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.rl.on_ray import node

_SECONDS_TO_JOIN = 300
_SECONDS_BETWEEN_LOOKS = 0.2
_OWN_TOKEN = secrets.token_hex()  # Ray keeps the first token that a process reads, even if the variable goes.


@contextlib.contextmanager
def connected(settings: OnPolicySettings) -> Iterator[None]:
    """Disconnecting ends the workers and frees their places, and so does the driver's death."""
    with contextlib.ExitStack() as stack:
        if settings.ray_address:
            _join_outside_cluster(settings.ray_address, stack)
        else:
            _connect(stack.enter_context(_start_cluster(settings)), stack)
        yield


def _join_outside_cluster(address: str, stack: contextlib.ExitStack) -> None:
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


@contextlib.contextmanager
def _start_cluster(settings: StageSettings) -> Iterator[str]:
    """Start a cluster, of this machine alone or of all the pods that torchrun has. Gives its address."""
    made_up = "" if node.TOKEN_VARIABLE in os.environ else _OWN_TOKEN
    os.environ.setdefault(node.TOKEN_VARIABLE, made_up)
    with node.running(_pod_ip() if _pods() > 1 else "127.0.0.1", _cpus(settings)) as first:
        if _pods() == 1:
            yield first.head
            return
        store = _store()
        store.set("token", made_up)  # One that the user gave is never passed on.
        store.set("head", first.head)
        try:
            _await_pods(store)
            threading.Thread(target=_pass_on_sigterm, args=(store,), daemon=True).start()
            yield first.head
        finally:
            store.set("ended", "")


def join_ray_cluster(settings: StageSettings) -> None:
    """Runs a node of the first pod's cluster until the stage ends. The first pod reports how it ended."""
    store = _store()
    while not store.check(["head"]):  # The first pod reads the data and the models before it starts Ray.
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    if token := store.get("token").decode():
        os.environ[node.TOKEN_VARIABLE] = token
    with node.running(_pod_ip(), _cpus(settings), head=store.get("head").decode()) as own:
        sigterms: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))
        store.set(f"joined/{os.environ['GROUP_RANK']}", "")
        while not store.check(["ended"]):
            if not own.is_alive():
                raise RlhfError("Ray's node in this pod died, perhaps for lack of memory. The same command resumes.")
            if sigterms:
                store.set("sigterm", "")
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _pass_on_sigterm(store: PrefixStore) -> None:
    """A pod that is told to leave stays until the driver, which gets the signal in its stead, has saved."""
    while not store.check(["ended"]):
        if store.check(["sigterm"]):
            os.kill(os.getpid(), signal.SIGTERM)
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _await_pods(store: PrefixStore) -> None:
    keys = {pod: f"joined/{pod}" for pod in range(1, _pods())}
    try:
        store.wait(list(keys.values()), timedelta(seconds=_SECONDS_TO_JOIN))
    except DistStoreError:
        absent = ", ".join(str(pod) for pod, key in keys.items() if not store.check([key]))
        raise RlhfError(
            f"After {_SECONDS_TO_JOIN} seconds, these pods have not joined Ray: {absent}. "
            "Check that a job's pods can reach each other on every port."
        ) from None


def _cpus(settings: StageSettings) -> int:
    """Where there is no GPU, a worker takes one of these. Each pod has room for an even share, whatever its cores."""
    groups = settings.ray_groups().values()
    return math.ceil(sum(group.nodes for group in groups) / _pods()) * max(group.per_node for group in groups)


def _pods() -> int:
    return int(os.environ.get("GROUP_WORLD_SIZE", 1))


def _pod_ip() -> str:
    return node.own_ip(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])


def _store() -> PrefixStore:
    return PrefixStore("rlhf/ray", TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
