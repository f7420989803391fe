"""Takes rows to the ranks that hold their experts, and brings the answers back. None is dropped or padded.

A row's address has a digit for each hop, which names a rank of that hop's group, and a last digit for the expert on the
rank where it ends up. Rows are kept in the order of their addresses, and each hop uses up the first digit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.models.grouped import Products, unsort
from kfp_rlhf.trainer.parallel.experts.transfer import Transfer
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
        transfer = Transfer(rows, hop.sent, hop.received, hop.group)
        yield None
        rows = transfer.finish().index_select(0, hop.order)
    rows = products(rows, counts)
    for hop in reversed(route):
        transfer = Transfer(unsort(rows, hop.order), hop.received, hop.sent, hop.group)
        yield None
        rows = transfer.finish()
    yield rows
