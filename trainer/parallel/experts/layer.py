"""One layer's experts, spread over a group of ranks.

The group has a slot for each expert, numbered rank by rank. Routers, checkpoints and the export know only the experts'
own numbers, so an expert can change its slot without changing the model.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfp_rlhf.trainer.models import grouped
from kfp_rlhf.trainer.parallel.experts.exchange import addresses, exchange
from kfp_rlhf.trainer.parallel.experts.groups import Groups
from kfp_rlhf.trainer.parallel.experts.stored import keep_only
from kfp_rlhf.trainer.parallel.pieces import Piece


class SpreadExperts:
    def __init__(self, module: nn.Module, groups: Groups, chunks: int) -> None:
        """Takes over a module that `experts_in` gave. Every weight in it is then [this rank's slots, ...]."""
        self.module, self.group, self.hops = module, groups.experts, groups.hops
        self.chunks = chunks if self.hops else 1
        experts = len(module.get_parameter("down_proj"))
        self.per_rank = experts // self.group.size
        self.slots = range(self.group.rank * self.per_rank, (self.group.rank + 1) * self.per_rank)
        self.tokens = torch.zeros(experts, dtype=torch.long, device=self.group.device)  # Sent to each, while counting.
        self.counting = False
        self.settle(list(range(experts)))
        keep_only(module, self.slots)
        module.forward = torch.compiler.disable(self.forward)  # The rows' shapes depend on the other ranks.

    def forward(self, states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """[T, d], [T, k], [T, k] -> [T, d]"""
        if self.counting:
            self.tokens.index_add_(0, choices.flatten(), torch.ones_like(choices.flatten()))
        tokens = grouped.in_compute_type(states).tensor_split(self.chunks)
        targets = self.address_of[choices].tensor_split(self.chunks)
        orders, counts = zip(*(grouped.sort_choices(some, len(self.placement)) for some in targets), strict=True)
        rows = [some.index_select(0, order // choices.shape[1]) for some, order in zip(tokens, orders, strict=True)]
        answers = exchange(rows, torch.stack(counts), self.hops, grouped.products(self.module, rows[0].dtype))
        return grouped.combine(torch.cat(list(map(grouped.unsort, answers, orders))), weights).to(states.dtype)

    def settle(self, placement: Sequence[int]) -> None:
        """Route by this placement, which names the expert in each slot."""
        self.placement = placement
        self.address_of = addresses(len(placement), self.hops)[torch.tensor(placement).argsort()].to(self.group.device)

    def move(self, values: Tensor, placement: Sequence[int]) -> None:
        """Rearrange something that has a row for each of this rank's slots. Only the rows that change slot travel."""
        was_in = {expert: slot for slot, expert in enumerate(self.placement)}
        moves = sorted((was_in[expert], slot) for slot, expert in enumerate(placement) if was_in[expert] != slot)
        leaving, arriving = (
            [
                [move[end] - self.slots.start for move in moves if move[end] in self.slots and move[1 - end] in theirs]
                for theirs in (range(start, start + self.per_rank) for start in range(0, len(placement), self.per_rank))
            ]
            for end in (0, 1)
        )
        sent = values[[slot for some in leaving for slot in some]]
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, [*map(len, arriving)], [*map(len, leaving)], self.group.channel)
        values[[slot for some in arriving for slot in some]] = received

    def located(self, piece: Piece, size: int) -> Iterator[Piece]:
        """A run of this rank's stack, as runs of the whole model's, in which an expert has `size` values."""
        for index, slot in enumerate(self.slots):
            first, end = max(piece.start, index * size), min(piece.start + len(piece.values), (index + 1) * size)
            if first < end:
                start = (self.placement[slot] - index) * size + first
                yield piece._replace(start=start, values=piece.values[first - piece.start : end - piece.start])
