"""A CPU's KV cache for groups of replies. It holds a prompt once, and a step reads it once for the whole group."""

import functools
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_rlhf.trainer.generation.kv_cache import Layers, Moves, grouped_queries
from kfp_rlhf.trainer.models.attention import Attend

_HIDDEN = -1e30  # A window may hide the whole prompt, and the logsumexp must then still be a number.


def are_in_groups(prompts: Sequence[list[int]]) -> bool:
    """Whether they repeat, and about equally often. A step pads every group to the size of the largest."""
    counts = Counter(map(tuple, prompts)).values()
    return bool(counts) and 2 * len(counts) <= len(prompts) and len(counts) * max(counts) <= 2 * len(prompts)


class SharedKvCache:
    """As `KvCache`, with a slot for each prompt and a row for each reply."""

    def __init__(self, rows: int, prompts: Sequence[list[int]], new_tokens: int) -> None:
        self.prompts = Layers(min(rows, len(set(map(tuple, prompts)))), max(map(len, prompts)))
        self.replies = Layers(rows, new_tokens)
        self.slots: dict[int, int] = {}  # Each row's.
        self.lengths = torch.zeros(self.prompts.rows, dtype=torch.long)  # Each slot's.

    def share(self, moves: Moves, columns: int) -> None:
        self.slots |= {target: self.slots[source] for source, target in moves}

    def keep(self, moves: Moves, columns: int) -> None:
        self.slots = {target: self.slots[source] for source, target in moves}
        self.replies.copy_rows(moves, columns)

    def filling(self, attend: Attend, rows: Tensor, columns: Tensor, origin: Tensor | None) -> Attend:
        new, which, lengths = rows.unique(return_inverse=True, return_counts=True)
        free = sorted(set(range(self.prompts.rows)) - set(self.slots.values()))[: len(new)]
        self.slots.update(zip(new.tolist(), free, strict=True))
        self.lengths[free] = lengths
        return self.prompts.filling(attend, torch.tensor(free)[which], columns, origin)

    def appending(self, positions: Tensor, columns: int) -> Attend:
        """Attends to the prompt and to the reply apart, and weighs the two by their shares of the softmax."""
        rows, slots = torch.arange(len(positions)), torch.tensor([self.slots[row] for row in range(len(positions))])
        ranks = F.one_hot(slots).cumsum(0)[rows, slots] - 1  # Each row's place in its group.
        members = rows.new_zeros(int(slots.max()) + 1, int(ranks.max()) + 1).index_put_((slots, ranks), rows)  # [P, S]
        lengths = self.lengths[slots]
        written = positions - lengths

        @functools.cache  # The layers with the same window share these.
        def masks(window: int | None, group: int) -> tuple[Tensor, Tensor]:
            first = positions + 1 - (window or columns)
            of_prompts = _mask(first, lengths)[members].repeat_interleave(group, dim=1)
            return of_prompts[:, None], _mask(first - lengths, written + 1)[:, None, None]

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            queries = grouped_queries(query, key)  # [B, Hkv, G, D]
            of_prompts, of_replies = masks(window, queries.shape[2])
            together = queries[members].transpose(1, 2).flatten(2, 3)  # [P, Hkv, S G, D]
            early, early_total = (
                each.unflatten(2, (members.shape[1], -1))[slots, :, ranks]
                for each in _attention(together, self.prompts[layer], of_prompts, scale)
            )
            late, late_total = _attention(
                queries, self.replies.store(layer, rows, written, key, value), of_replies, scale
            )
            return late.lerp(early, (early_total - late_total).sigmoid()[..., None]).flatten(1, 2).transpose(0, 1)[None]

        return store_and_attend


def _mask(starts: Tensor, stops: Tensor) -> Tensor:
    """What to add to the scores of rows that see these columns. -> [B, columns]"""
    column = torch.arange(int(stops.max()))
    return torch.where((column >= starts[:, None]) & (column < stops[:, None]), 0.0, _HIDDEN)


def _attention(queries: Tensor, cache: Tensor, mask: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The output, and the logsumexp of the scores, which torch's public function keeps to itself."""
    keys, values = cache[:, : len(queries), : mask.shape[-1]].transpose(2, 3)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    output, total = kernel(queries, keys, values, attn_mask=mask, scale=scale)
    return output, total
