"""ZeRO for weights that all ranks of a group hold: each updates its own run of each, and shares the result."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_rlhf.trainer.config import Sharding
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.world import World

# Torch 2.11 has only the second of each pair of names, and 2.13 warns of it.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Shards:
    """The weights travel together, as a table with a row for each rank."""

    def __init__(self, weights: dict[str, nn.Parameter], group: World, sharding: Sharding) -> None:
        self.weights, self.group = weights, group
        self.index, self.count = (group.rank, group.size) if sharding else (0, 1)
        self.widths = {name: math.ceil(weight.numel() / self.count) for name, weight in weights.items()}
        self._summed: Tensor | None = None  # This rank's row of the gradient.
        if sharding >= Sharding.GRADIENTS and group.size > 1:
            for weight in weights.values():
                weight.register_post_accumulate_grad_hook(self._reduce_once_all_are_ready)

    def pieces(self) -> list[Piece]:
        owned = self.count > 1 or self.group.rank == 0
        return [
            Piece(name, self.index * self.widths[name], self.own(name, weight.data), owned)
            for name, weight in self.weights.items()
        ]

    def own(self, name: str, whole: Tensor) -> Tensor:
        """This rank's run of a weight, or of something of its shape. The last ranks' may be short or empty."""
        return whole.view(-1)[self.index * self.widths[name] :][: self.widths[name]]

    def whole(self, name: str, own: Tensor) -> Tensor:
        """All ranks' runs of something that has a weight's shape."""
        weight = self.weights[name]
        return self._from_all(_padded(own, self.widths[name])).view(-1)[: weight.numel()].view(weight.shape)

    def gradients(self) -> dict[str, Tensor]:
        """Hand over this rank's run of each gradient, summed over the group."""
        if self.group.size == 1:
            return self._take()
        self._reduce()
        summed, self._summed = self._summed, None
        assert summed is not None
        runs = summed.split(list(self.widths.values()))
        return {piece.name: run[: len(piece.values)] for piece, run in zip(self.pieces(), runs, strict=True)}

    def share(self) -> None:
        """Bring the other ranks' runs of the weights up to date."""
        if self.count > 1:
            table = self._from_all(torch.cat([_padded(p.values, self.widths[p.name]) for p in self.pieces()]))
            for weight, runs in zip(self.weights.values(), table.split(list(self.widths.values()), 1), strict=True):
                weight.data.view(-1).copy_(runs.flatten()[: weight.numel()])

    def _reduce_once_all_are_ready(self, _: Tensor) -> None:
        if all(weight.grad is not None for weight in self.weights.values()):
            self._reduce()

    def _reduce(self) -> None:
        if not (gradients := self._take()):
            return
        columns = (_padded(gradients[name], self.count * width) for name, width in self.widths.items())
        table = torch.cat([column.view(self.count, -1) for column in columns], dim=1)
        if self.count > 1:
            row = torch.empty_like(table[0])
            _reduce_scatter(row, table.view(-1), group=self.group.channel)
        else:
            dist.all_reduce(row := table[0], group=self.group.channel)
        self._summed = row if self._summed is None else self._summed.add_(row)

    def _take(self) -> dict[str, Tensor]:
        gradients = {name: weight.grad.view(-1) for name, weight in self.weights.items() if weight.grad is not None}
        for weight in self.weights.values():
            weight.grad = None
        return gradients

    def _from_all(self, row: Tensor) -> Tensor:
        if self.count == 1:
            return row[None]
        table = row.new_empty(self.count, len(row))
        _all_gather(table.view(-1), row, group=self.group.channel)
        return table


def _padded(values: Tensor, length: int) -> Tensor:
    return values if len(values) == length else F.pad(values, (0, length - len(values)))
