"""A KV cache for groups of replies. It holds a prompt once, and a step reads it once for the whole group."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from kfp_rlhf.trainer.data.batch import to_device
from kfp_rlhf.trainer.generation.cache_attention import CacheAttention, grouped_queries, layer_output
from kfp_rlhf.trainer.generation.kv_cache import CacheOptions, Layers, Moves
from kfp_rlhf.trainer.models.attention import Attend
from kfp_rlhf.trainer.models.eager_attention import AttentionOptions


def are_in_groups(prompts: Sequence[list[int]]) -> bool:
    """Whether they repeat, and about equally often. A step pads every group to the size of the largest."""
    counts = Counter(map(tuple, prompts)).values()
    return bool(counts) and 2 * len(counts) <= len(prompts) and len(counts) * max(counts) <= 2 * len(prompts)


class SharedKvCache:
    """As `KvCache`, with a slot for each of P prompts and a row for each reply. A group has at most S rows."""

    def __init__(self, options: CacheOptions, prompts: Sequence[list[int]], new_tokens: int) -> None:
        counts, rows = Counter(map(tuple, prompts)), options.rows
        self.options, self.replies = options, Layers(rows, new_tokens)
        self.prompts = Layers(min(rows, len(counts)), max(map(len, prompts)))
        self.slot_of: dict[int, int] = {}  # By row.
        self.length_of: dict[int, int] = {}  # By slot.
        # A recorded step reads these same tensors each time, so they change in place.
        indices = functools.partial(torch.zeros, dtype=torch.long, device=options.device)
        self.places = indices(2, rows)  # Each row's slot, and its rank in the group.
        self.members = indices(self.prompts.rows, min(rows, max(counts.values())))  # [P, S], each group's rows
        self.lengths = indices(self.prompts.rows)
        self.in_use = (*self.members.shape, self.prompts.columns)  # The slots, ranks and columns that a step reads.

    def share(self, moves: Moves, columns: int) -> None:
        self.slot_of |= {target: self.slot_of[source] for source, target in moves}
        self._index()

    def keep(self, moves: Moves, columns: int) -> None:
        self.slot_of = {target: self.slot_of[source] for source, target in moves}
        self.replies.copy_rows(moves, columns)
        self._index()

    def filling(self, attend: Attend, lengths: dict[int, int], columns: Tensor, origin: Tensor | None) -> Attend:
        free = sorted(set(range(self.prompts.rows)) - set(self.slot_of.values()))[: len(lengths)]
        self.slot_of.update(zip(lengths, free, strict=True))
        by_slot = dict(zip(free, lengths.values(), strict=True))
        self.length_of |= by_slot
        return self.prompts.filling(attend, by_slot, columns, origin)

    def appending(self, positions: Tensor, columns: int) -> Attend:
        """Attends to the prompt and to the reply apart, and weighs the two by their shares of the softmax."""
        rows, (slots, ranks) = torch.arange(len(positions), device=positions.device), self.places[:, : len(positions)]
        groups, size, longest = self.in_use
        members, lengths, flash = self.members[:groups, :size], self.lengths[:groups, None], self.options.flash
        written = (positions - self.lengths[slots]).clamp(min=0)  # An idle row's position is 0.
        most_written = self.replies.columns if self.options.fixed_shapes else int(written.max()) + 1

        @functools.cache
        def attentions(window: int | None) -> tuple[CacheAttention, CacheAttention]:
            reach = min(window or columns, columns)
            in_prompts = (positions + 1 - reach)[members] if reach < columns else torch.zeros_like(lengths)
            in_replies = (written[:, None] + 1 - reach).clamp(min=0)
            return (
                CacheAttention(in_prompts.clamp(min=0), lengths, longest, flash and reach == columns),
                CacheAttention(in_replies, written[:, None] + 1, most_written, flash),
            )

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            to_prompts, to_replies = attentions(options.window)
            replies = self.replies.store(layer, rows, written, key, value)
            queries = grouped_queries(query, replies)  # [B, Hkv, G, D]
            together = queries[members].transpose(1, 2).flatten(2, 3)  # [P, Hkv, S G, D]
            early, early_total = (
                each.unflatten(2, (size, -1))[slots, :, ranks]
                for each in to_prompts.with_logsumexp(together, self.prompts[layer], options)
            )
            late, late_total = to_replies.with_logsumexp(queries, replies, options)
            output = late.float().lerp(early.float(), (early_total - late_total).sigmoid()[..., None])
            return layer_output(output, early_total.logaddexp(late_total), options)

        return store_and_attend

    def _index(self) -> None:
        """An idle row counts as the first of slot 0, and a free slot as a prompt of one token. Nothing reads theirs."""
        groups: dict[int, list[int]] = defaultdict(list)
        for row, slot in self.slot_of.items():
            groups[slot].append(row)
        places, members = np.zeros(self.places.shape, np.int64), np.zeros(self.members.shape, np.int64)
        lengths = np.ones(len(members), np.int64)
        for slot, rows in groups.items():
            places[0, rows], places[1, rows] = slot, range(len(rows))
            members[slot, : len(rows)], lengths[slot] = rows, self.length_of[slot]
        for tensor, values in ((self.places, places), (self.members, members), (self.lengths, lengths)):
            tensor.copy_(to_device(values, tensor.device))
        if not self.options.fixed_shapes:
            self.in_use = (*(places.max(1) + 1).tolist(), int(lengths.max()))
