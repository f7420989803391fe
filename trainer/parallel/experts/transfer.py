"""An all-to-all that starts now and is awaited later, in the backward pass as in the forward one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.parallel.world import World


class Transfer:
    """Autograd runs a pass's steps in reverse, so what ran between the start and the finish does so again."""

    def __init__(self, rows: Tensor, sent: list[int], received: list[int], group: World) -> None:
        """`sent` and `received` count the rows for and from each rank of the group."""
        self._wire = _Wire(sent, received, group)
        # It is empty, and links the two ends for autograd.
        self._ticket: Tensor = _Start.apply(rows, self._wire)  # type: ignore[no-untyped-call]

    def finish(self) -> Tensor:
        arrived: Tensor = _Finish.apply(self._ticket, self._wire)  # type: ignore[no-untyped-call]
        return arrived


class _Wire:
    def __init__(self, sent: list[int], received: list[int], group: World) -> None:
        self.sent, self.received, self.group = sent, received, group
        self._in_flight: list[tuple[Any, Tensor]] = []

    def start(self, rows: Tensor, backward: bool) -> Tensor:
        sent, received = (self.received, self.sent) if backward else (self.sent, self.received)
        arriving = rows.new_empty(sum(received), *rows.shape[1:])
        work = dist.all_to_all_single(arriving, rows.contiguous(), received, sent, self.group.channel, async_op=True)
        self._in_flight.append((work, arriving))
        return rows.new_empty(0)

    def wait(self) -> Tensor:
        work, arrived = self._in_flight.pop()
        work.wait()
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, wire: _Wire) -> Tensor:
        context.wire = wire
        return wire.start(rows.detach(), backward=False)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.wire.wait(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, wire: _Wire) -> Tensor:
        context.wire = wire
        return wire.wait()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.wire.start(gradients[0], backward=True), None
