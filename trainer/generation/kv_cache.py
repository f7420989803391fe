"""The keys and values of sequences that are being written, and attention over them."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_rlhf.trainer.data.batch import spread
from kfp_rlhf.trainer.models.attention import Attend, Bounds, flash_attention


class KvCache:
    """A row for each sequence, allocated once. A token's column is its position."""

    def __init__(self, rows: int, capacity: int, flash: bool) -> None:
        self.rows, self.capacity, self.flash = rows, capacity, flash
        self.layers: dict[nn.Module, Tensor] = {}  # Keys and values: [2, rows, capacity, Hkv, D]

    def copy(self, sources: Tensor, targets: Tensor, columns: int) -> None:
        """Copy the first columns of some rows into other rows."""
        for cache in self.layers.values():
            cache[:, targets, :columns] = cache[:, sources, :columns]

    def filling(self, attend: Attend, rows: Tensor, columns: Tensor, origin: Tensor | None) -> Attend:
        """Attention for a packed batch of prompts, which also stores each token at its row and column."""

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            self._store(layer, rows, columns, *(spread(new, origin, dim=2) for new in (key, value)))
            return attend(layer, query, key, value, scale, window)

        return store_and_attend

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
            keys, values = self._store(layer, rows, positions, key, value)[:, : len(rows)]
            # The G query heads that share a key head stand in for positions, so the cache is read once for them all.
            grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # [B, Hkv, G, D]
            if self.flash:
                q, k, v = (tensor.flatten(0, 1) for tensor in (grouped.transpose(1, 2), keys, values))
                output = flash_attention(q, k, v, bounds(window, grouped.shape[2]), scale, reach=(-1, -1))
                output = output.unflatten(0, (len(rows), -1)).transpose(1, 2)
            else:
                keys, values = (tensor[:, :columns].transpose(1, 2) for tensor in (keys, values))
                output = F.scaled_dot_product_attention(grouped, keys, values, mask(window, query.dtype), scale=scale)
            return output.flatten(1, 2).transpose(0, 1)[None]

        return store_and_attend

    def _store(self, layer: nn.Module, rows: Tensor, columns: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store T tokens' keys and values, each [1, Hkv, T, D]. Returns the layer's cache."""
        if layer not in self.layers:
            self.layers[layer] = key.new_zeros(2, self.rows, self.capacity, key.shape[1], key.shape[3])
        for cache, new in zip(self.layers[layer], (key, value), strict=True):
            cache[rows, columns] = new[0].transpose(0, 1)
        return self.layers[layer]
