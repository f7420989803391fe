"""The keys and values of sequences that are being written, and attention over them."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_rlhf.trainer.data.batch import spread, to_device
from kfp_rlhf.trainer.models.attention import Attend, Bounds, flash_attention

Moves = Sequence[tuple[int, int]]  # Rows, each with the one that is to become its copy.


def copy_rows(tensors: Sequence[Tensor], moves: Moves) -> None:
    if tensors and (real := [(source, target) for source, target in moves if source != target]):
        sources, targets = to_device(np.array(real, np.int64), tensors[0].device).T
        for tensor in tensors:
            tensor[targets] = tensor[sources]


def grouped_queries(query: Tensor, key: Tensor) -> Tensor:
    """The G query heads that share a key head stand in for positions, so the cache is read once for them all.

    [1, H, B, D] -> [B, Hkv, G, D]
    """
    grouped: Tensor = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
    return grouped


class Layers(dict[nn.Module, Tensor]):
    """Each layer's keys and values, allocated once. [2, rows, columns, Hkv, D]"""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns

    def store(self, layer: nn.Module, rows: Tensor, columns: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store T tokens' keys and values, each [1, Hkv, T, D]. Returns the layer's cache."""
        if layer not in self:
            self[layer] = key.new_zeros(2, self.rows, self.columns, key.shape[1], key.shape[3])
        for cache, new in zip(self[layer], (key, value), strict=True):
            cache[rows, columns] = new[0].transpose(0, 1)
        return self[layer]

    def filling(self, attend: Attend, rows: Tensor, columns: Tensor, origin: Tensor | None) -> Attend:
        """Attention for a packed batch of prompts, which also stores each token at its row and column."""

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            self.store(layer, rows, columns, *(spread(new, origin, dim=2) for new in (key, value)))
            return attend(layer, query, key, value, scale, window)

        return store_and_attend

    def copy_rows(self, moves: Moves, columns: int) -> None:
        copy_rows([cache[:, :, :columns].transpose(0, 1) for cache in self.values()], moves)


class KvCache:
    """A row for each sequence. A token's column is its position."""

    def __init__(self, rows: int, capacity: int, flash: bool) -> None:
        self.layers, self.capacity, self.flash = Layers(rows, capacity), capacity, flash

    def share(self, moves: Moves, columns: int) -> None:
        """Give new rows the prompts of others, which are within these columns."""
        self.layers.copy_rows(moves, columns)

    def keep(self, moves: Moves, columns: int) -> None:
        """Go on with only these rows, in their new places."""
        self.layers.copy_rows(moves, columns)

    def filling(self, attend: Attend, rows: Tensor, columns: Tensor, origin: Tensor | None) -> Attend:
        return self.layers.filling(attend, rows, columns, origin)

    def appending(self, positions: Tensor, columns: int) -> Attend:
        """Attention for one new token of each of the first B rows. `positions` is [B], and each is below `columns`."""
        rows = torch.arange(len(positions), device=positions.device)

        @functools.cache  # The layers with the same window share these.
        def first(window: int | None) -> Tensor:
            return (positions + 1 - (window or columns)).clamp(min=0)

        @functools.cache
        def mask(window: int | None, dtype: torch.dtype) -> Tensor:
            column = torch.arange(columns, device=positions.device)
            hidden = (column < first(window)[:, None]) | (column > positions[:, None])
            return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None, None]

        @functools.cache
        def bounds(window: int | None, group: int) -> Bounds:
            # The unused columns between two rows count as a sequence with no queries, so the kernel never reads them.
            keys = torch.stack([first(window), positions + 1], dim=1) + rows[:, None] * self.capacity
            queries = torch.stack([rows, rows + 1], dim=1) * group
            return Bounds(queries.flatten().int(), keys.flatten().int(), group, self.capacity)

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            keys, values = self.layers.store(layer, rows, positions, key, value)[:, : len(rows)]
            grouped = grouped_queries(query, key)
            if self.flash:
                q, k, v = (tensor.flatten(0, 1) for tensor in (grouped.transpose(1, 2), keys, values))
                output = flash_attention(q, k, v, bounds(window, grouped.shape[2]), scale, reach=(-1, -1))
                output = output.unflatten(0, (len(rows), -1)).transpose(1, 2)
            else:
                keys, values = (tensor[:, :columns].transpose(1, 2) for tensor in (keys, values))
                output = F.scaled_dot_product_attention(grouped, keys, values, mask(window, query.dtype), scale=scale)
            return output.flatten(1, 2).transpose(0, 1)[None]

        return store_and_attend
