"""Tensors in pieces, and how the pieces travel between ranks."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.parallel.world import World


class Piece(NamedTuple):
    """A run of a flattened tensor's values."""

    name: str
    start: int
    values: Tensor  # [n], a view of what the engine holds, so that writing to it restores it
    owned: bool = True  # Of the ranks that hold the same run, one owns it.

    @property
    def span(self) -> range:
        return range(self.start, self.start + len(self.values))


class Replicas:
    """Gives each run that several ranks hold to one of them to fill, so that all have about as much to do.

    All ranks make one, fill the pieces in `own`, and call `share`.
    """

    def __init__(self, pieces: Sequence[Piece], world: World) -> None:
        self.world = world
        self.held = {(piece.name, piece.span): piece for piece in pieces if len(piece.values)}
        unowned = world.gather([run for run, piece in self.held.items() if not piece.owned])
        shared = set(itertools.chain(*unowned))
        self.holders: dict[tuple[str, range], list[int]] = defaultdict(list)
        for rank, runs in enumerate(world.gather([run for run in self.held if run in shared])):
            for run in runs:
                self.holders[run].append(rank)

        loads = world.gather(sum(len(span) for name, span in self.held if (name, span) not in shared))
        self.fillers = {}
        for name, span in sorted(self.holders, key=lambda run: -len(run[1])):
            rank = self.fillers[name, span] = min(self.holders[name, span], key=lambda rank: loads[rank])
            loads[rank] += len(span)
        self.own = [piece for run, piece in self.held.items() if self.fillers.get(run, world.rank) == world.rank]

    def share(self) -> None:
        rank, channel = self.world.rank, self.world.channel
        for run, holders in self.holders.items():
            if len(holders) == self.world.size:
                dist.broadcast(self.held[run].values, group=channel, group_src=self.fillers[run])
            elif rank == self.fillers[run]:
                for other in (other for other in holders if other != rank):
                    dist.send(self.held[run].values, group=channel, group_dst=other)
            elif rank in holders:
                dist.recv(self.held[run].values, group=channel, group_src=self.fillers[run])


class Gatherer:
    """Brings tensors that are in pieces to the leader. All ranks make one, and then take the same names in turn."""

    def __init__(self, pieces: Sequence[Piece], world: World, device: torch.device) -> None:
        self.world, self.device = world, device
        self.held: dict[str, dict[range, Tensor]] = defaultdict(dict)
        for piece in pieces:
            if len(piece.values) and (piece.owned or world.is_leader):
                self.held[piece.name][piece.span] = piece.values
        # The leader comes first, so nothing that it holds is sent to it.
        self.senders: dict[str, dict[range, int]] = defaultdict(dict)
        for rank, theirs in enumerate(world.gather({name: list(runs) for name, runs in self.held.items()})):
            for name, spans in theirs.items():
                for span in spans:
                    self.senders[name].setdefault(span, rank)
        self.names = set(self.senders)

    def send(self, name: str) -> None:
        for span, rank in self.senders[name].items():
            if rank == self.world.rank:
                dist.send(self.held[name][span].to(self.device, torch.float32), group=self.world.channel, group_dst=0)

    def receive(self, name: str, shape: torch.Size) -> Tensor:
        """Returns a whole tensor in fp32. Where the leader holds all of it, this may be a view."""
        if (own := self.held[name].get(range(shape.numel()))) is not None and len(self.senders[name]) == 1:
            return own.to(self.device, torch.float32).view(shape)
        if sum(map(len, self.senders[name])) != shape.numel():
            raise RuntimeError(f"The ranks' pieces of {name} do not add up to it.")
        whole = torch.empty(shape.numel(), dtype=torch.float32, device=self.device)
        for span, rank in self.senders[name].items():
            if rank == self.world.rank:
                whole[span.start : span.stop].copy_(self.held[name][span])
            else:
                dist.recv(whole[span.start : span.stop], group=self.world.channel, group_src=rank)
        return whole.view(shape)
