"""The processes that share a piece of work."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from kfp_rlhf.trainer.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    channel: dist.ProcessGroup | None = None  # By default, the group of all ranks.

    @classmethod
    def join(cls) -> Self:
        """The group that torchrun started, or this process alone."""
        cuda = torch.cuda.is_available()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")
        if cuda and device.index >= torch.cuda.device_count():
            raise InputError(
                f"There are more processes than this node's {torch.cuda.device_count()} GPUs. Lower nproc."
            )
        if cuda:
            torch.cuda.set_device(device)
        if "LOCAL_RANK" not in os.environ or os.environ["WORLD_SIZE"] == "1":
            return cls(0, 1, device)
        if not dist.is_initialized():
            if os.environ.get("MASTER_ADDR") == "127.0.0.1":
                _keep_collectives_on_loopback()
            dist.init_process_group(_backend(device))
        return cls(dist.get_rank(), dist.get_world_size(), device)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def group(self) -> dist.ProcessGroup:
        """The process group. Engines need one even where there is one process."""
        if not dist.is_initialized():
            _keep_collectives_on_loopback()
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(_backend(self.device), store=store, rank=0, world_size=1)
        group = self.channel or dist.group.WORLD
        assert group is not None
        return group

    def for_another_thread(self) -> Self:
        """The same ranks, in a process group of their own."""
        return self if self.size == 1 else replace(self, channel=dist.new_group(backend="gloo"))

    def patient(self) -> Self:
        """The same ranks, which wait for each other longer than a collective's half hour. The heartbeat still holds."""
        return self if self.size == 1 else replace(self, channel=dist.new_group(None, timedelta(days=7), "gloo"))

    def any(self, flag: bool) -> bool:
        """Whether it holds on any rank."""
        flags = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(flags, group=self.channel)
        return bool(flags)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.channel)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        """What the leader makes, on every rank."""
        return self.gather([make()] if self.is_leader else [])[0][0]

    def share(self, lengths: Sequence[int]) -> list[int]:
        """This rank's part of some items, longest first. Each goes in turn to the rank that has the fewest tokens."""
        tokens, mine = [0] * self.size, []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            rank = tokens.index(min(tokens))
            tokens[rank] += lengths[index]
            if rank == self.rank:
                mine.append(index)
        return mine

    def collect(self, results: dict[int, T]) -> list[T]:
        """All ranks' results for their shares, in the items' order."""
        merged = {index: result for part in self.gather(results) for index, result in part.items()}
        return [merged[index] for index in range(len(merged))]


def _backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _keep_collectives_on_loopback() -> None:
    """Overrides the interfaces that a site names for its jobs that span machines."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
