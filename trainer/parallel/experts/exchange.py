"""Takes rows to the ranks that hold their experts, and brings the answers back. None is dropped or padded.

A row's address has a digit for each hop, which names a rank of that hop's group, and a last digit for the expert on the
rank where it ends up. Rows are kept in the order of their addresses, and each hop uses up the first digit.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.models.grouped import Products, unsort
from kfp_rlhf.trainer.parallel.world import World


class _Hop(NamedTuple):
    group: World
    sent: list[int]
    received: list[int]
    order: Tensor  # Rows arrive in the order of their senders. This puts them in that of their addresses again.


def addresses(experts: int, hops: Sequence[World]) -> Tensor:
    """The address of each of a group's slots, which are numbered rank by rank. [E]"""
    digits = torch.arange(experts).view(*(hop.size for hop in hops), -1)
    # The first hop stays inside a node, which is the lower digit of a rank's number.
    return digits.permute(*reversed(range(len(hops))), -1).flatten()


def exchange(chunks: Sequence[Tensor], counts: Tensor, hops: Sequence[World], products: Products) -> list[Tensor]:
    """The experts' answers to each chunk's rows [n, d]. `counts` [chunks, E] says how many have each address.

    The chunks take turns, each running until it has started a transfer. So one computes while the others travel.
    """
    routes, counts = _plan(counts, hops)
    trips = [_round_trip(*each, products) for each in zip(chunks, routes, counts, strict=True)]
    for _ in range(2 * len(hops)):
        for trip in trips:
            next(trip)
    return [answers for trip in trips for answers in trip if answers is not None]


def _plan(counts: Tensor, groups: Sequence[World]) -> tuple[list[list[_Hop]], Tensor]:
    """The counts go ahead of the rows. Returns each chunk's route, and its rows for each of this rank's experts."""
    routes: list[list[_Hop]] = [[] for _ in counts]
    for group in groups:
        outgoing = counts.unflatten(1, (group.size, -1)).transpose(0, 1).contiguous()  # [ranks, chunks, rest]
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group.channel)
        sent, received = torch.stack([outgoing, incoming]).sum(3).mT.tolist()  # Each is [chunks, ranks].
        rest = torch.arange(incoming.shape[2], device=counts.device).repeat(group.size)
        for chunk, route in enumerate(routes):
            arrivals = rest.repeat_interleave(incoming[:, chunk].flatten(), output_size=sum(received[chunk]))
            route.append(_Hop(group, sent[chunk], received[chunk], arrivals.argsort(stable=True)))
        counts = incoming.sum(0)
    return routes, counts


def _round_trip(rows: Tensor, route: list[_Hop], counts: Tensor, products: Products) -> Iterator[Tensor | None]:
    """Pauses whenever its rows are on their way, and at last gives the answers."""
    for hop in route:
        finish = _send(rows, _AllToAll(hop.sent, hop.received, hop.group))
        yield None
        rows = finish().index_select(0, hop.order)
    rows = products(rows, counts)
    for hop in reversed(route):
        finish = _send(unsort(rows, hop.order), _AllToAll(hop.received, hop.sent, hop.group))
        yield None
        rows = finish()
    yield rows


def _send(rows: Tensor, transfer: "_AllToAll") -> Callable[[], Tensor]:
    """Starts a transfer, and returns a function that waits for the rows that arrive."""
    start, start_back = (functools.partial(transfer.start, backward=backward) for backward in (False, True))
    # The link is empty, and joins the two ends for autograd.
    link = _WithBackward.apply(rows, start, lambda _: transfer.wait())  # type: ignore[no-untyped-call]
    return functools.partial(_WithBackward.apply, link, lambda _: transfer.wait(), start_back)


class _AllToAll:
    """An all-to-all that starts now and is awaited later, in the backward pass as in the forward one.

    Autograd runs a pass's steps in reverse, so what ran between the start and the wait does so again.
    """

    def __init__(self, sent: list[int], received: list[int], group: World) -> None:
        self.sent, self.received, self.group = sent, received, group  # The counts of rows for and from each rank.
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


class _WithBackward(torch.autograd.Function):
    """Applies one function to the values, and another to their gradient."""

    @staticmethod
    def forward(context: Any, values: Tensor, on_values: Callable[[Tensor], Tensor], on_gradient: Any) -> Tensor:
        context.on_gradient = on_gradient
        return on_values(values.detach())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.on_gradient(gradients[0]), None, None
