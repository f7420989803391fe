"""The keys and values of sequences that are being written."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kfp_rlhf.trainer.data.batch import spread, to_device
from kfp_rlhf.trainer.generation.cache_attention import CacheAttention, grouped_queries
from kfp_rlhf.trainer.models.attention import Attend, for_fused_kernel
from kfp_rlhf.trainer.models.eager_attention import AttentionOptions

Moves = Sequence[tuple[int, int]]  # Rows, each with the one that is to become its copy.


def copy_rows(tensors: Sequence[Tensor], moves: Moves) -> None:
    if tensors and (real := [(source, target) for source, target in moves if source != target]):
        sources, targets = to_device(np.array(real, np.int64), tensors[0].device).T
        for tensor in tensors:
            tensor[targets] = tensor[sources]


class CacheOptions(NamedTuple):
    rows: int
    device: torch.device
    flash: bool  # Whether the device has FlashAttention.
    fixed_shapes: bool  # Whether every step must have the same shapes, and read the same tensors.


class Layers(dict[nn.Module, Tensor]):
    """Each layer's keys and values, allocated once. [2, rows, columns, Hkv, D]"""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns

    def store(self, layer: nn.Module, rows: Tensor, columns: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store T tokens' keys and values, each [1, Hkv, T, D]. Returns the layer's cache."""
        key, value = for_fused_kernel(key, value)
        if layer not in self:
            self[layer] = key.new_zeros(2, self.rows, self.columns, key.shape[1], key.shape[3])
        for cache, new in zip(self[layer], (key, value), strict=True):
            cache[rows, columns] = new[0].transpose(0, 1)
        return self[layer]

    def filling(self, attend: Attend, lengths: dict[int, int], columns: Tensor, origin: Tensor | None) -> Attend:
        """Attention for a packed batch of prompts, which also stores them. `lengths` has their rows, in order."""
        rows = to_device(np.repeat(np.array(list(lengths), np.int64), list(lengths.values())), columns.device)

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            query, key, value = for_fused_kernel(query, key, value)
            self.store(layer, rows, columns, *(spread(new, origin, dim=2) for new in (key, value)))
            return attend(layer, query, key, value, options)

        return store_and_attend

    def copy_rows(self, moves: Moves, columns: int) -> None:
        copy_rows([cache[:, :, :columns].transpose(0, 1) for cache in self.values()], moves)


class KvCache:
    """A row for each sequence. A token's column is its position."""

    def __init__(self, options: CacheOptions, capacity: int) -> None:
        self.layers, self.flash = Layers(options.rows, capacity), options.flash

    def share(self, moves: Moves, columns: int) -> None:
        """Give new rows the prompts of others, which are within these columns."""
        self.layers.copy_rows(moves, columns)

    def keep(self, moves: Moves, columns: int) -> None:
        """Go on with only these rows, in their new places."""
        self.layers.copy_rows(moves, columns)

    def filling(self, attend: Attend, lengths: dict[int, int], columns: Tensor, origin: Tensor | None) -> Attend:
        return self.layers.filling(attend, lengths, columns, origin)

    def appending(self, positions: Tensor, columns: int) -> Attend:
        """Attention for one new token of each of the first B rows. `positions` is [B], and each is below `columns`."""
        rows, stops = torch.arange(len(positions), device=positions.device), positions[:, None] + 1

        @functools.cache
        def attention(window: int | None) -> CacheAttention:
            return CacheAttention((stops - (window or columns)).clamp(min=0), stops, columns, self.flash)

        def store_and_attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            cache = self.layers.store(layer, rows, positions, key, value)
            return attention(options.window)(grouped_queries(query, cache), cache, options)

        return store_and_attend
