"""Attention of new tokens over a KV cache, by the fastest kernel that the device and the layer allow."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from kfp_rlhf.trainer.models.attention import MOST_FLASH_WIDTH, Bounds, flash_attention_with_logsumexp
from kfp_rlhf.trainer.models.eager_attention import AttentionOptions, eager_attention, with_sinks

_HIDDEN = -1e30  # A window may hide a whole prompt, and the logsumexp must then still be a number.


def grouped_queries(query: Tensor, cache: Tensor) -> Tensor:
    """The G query heads that share a key head stand in for positions, so the cache is read once for them all.

    [1, H, B, D] -> [B, Hkv, G, D]
    """
    grouped: Tensor = query[0].transpose(0, 1).unflatten(1, (cache.shape[3], -1))
    return grouped.to(cache.dtype)


def layer_output(output: Tensor, logsumexp: Tensor, options: AttentionOptions) -> Tensor:
    """[B, Hkv, G, D], [B, Hkv, G] -> [1, H, B, D]"""
    return with_sinks(output.flatten(1, 2), logsumexp.flatten(1), options.sinks).transpose(0, 1)[None]


class CacheAttention:
    """For one step, and all layers with one window. It reads the first N rows of a cache, [2, rows, columns, Hkv, D].

    Row n's queries see the columns from `starts[n]` up to `stops[n]`, which is at most `columns`. `stops` is [N, 1].
    `starts` is [N, 1], or [N, S] for S sets of queries in each row. `flash` needs the former, and no empty row.
    """

    def __init__(self, starts: Tensor, stops: Tensor, columns: int, flash: bool) -> None:
        self.starts, self.stops, self.columns, self.flash = starts, stops, columns, flash
        self.mask, self.bounds = functools.cache(self._mask), functools.cache(self._bounds)

    def __call__(self, queries: Tensor, cache: Tensor, options: AttentionOptions) -> Tensor:
        """For a row that is all there is to see. [B, Hkv, G, D] -> [1, H, B, D]"""
        if self._takes_flash(queries, options) or not options.is_plain:
            return layer_output(*self.with_logsumexp(queries, cache, options), options)
        mask = self.mask(queries.shape[2], queries.dtype)
        output = F.scaled_dot_product_attention(queries, *self._read(cache), mask, scale=options.scale)
        return output.flatten(1, 2).transpose(0, 1)[None]

    def with_logsumexp(self, queries: Tensor, cache: Tensor, options: AttentionOptions) -> tuple[Tensor, Tensor]:
        """[N, Hkv, Q, D] -> [N, Hkv, Q, D], [N, Hkv, Q]"""
        rows, _, count, _ = queries.shape
        if self._takes_flash(queries, options):
            q, k, v = (tensor.flatten(0, 1) for tensor in (queries.transpose(1, 2), *cache[:, :rows]))
            found = flash_attention_with_logsumexp(q, k, v, self.bounds(count, cache.shape[2]), options.scale)
            output, logsumexp = (each.unflatten(0, (rows, count)).transpose(1, 2) for each in found)
            return output, logsumexp
        (keys, values), mask = self._read(cache), self.mask(count, torch.float32)
        if queries.is_cpu and options.softcap is None:  # Torch's public function keeps the logsumexp to itself.
            kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
            output, logsumexp = kernel(queries, keys, values, attn_mask=mask, scale=options.scale)
            return output, logsumexp
        return eager_attention(queries, keys, values, mask, options)

    def _takes_flash(self, queries: Tensor, options: AttentionOptions) -> bool:
        return self.flash and options.softcap is None and queries.shape[-1] <= MOST_FLASH_WIDTH

    def _read(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = cache[:, : len(self.stops), : self.columns].transpose(2, 3)
        return keys, values

    def _mask(self, queries: int, dtype: torch.dtype) -> Tensor:
        """What to add to the scores. -> [N, 1, 1 or Q, columns]"""
        column, sets = torch.arange(self.columns, device=self.stops.device), self.starts.shape[1]
        seen = (column >= self.starts[..., None]) & (column < self.stops[..., None])
        mask = torch.where(seen, 0.0, _HIDDEN).to(dtype)
        return (mask if sets == 1 else mask.repeat_interleave(queries // sets, dim=1))[:, None]

    def _bounds(self, queries: int, capacity: int) -> Bounds:
        """The unused columns between two rows count as a sequence with no queries, so the kernel never reads them."""
        rows = torch.arange(len(self.stops), device=self.stops.device)[:, None]
        of_queries = torch.cat([rows, rows + 1], dim=1) * queries
        of_keys = torch.cat([self.starts, self.stops], dim=1) + rows * capacity
        return Bounds(of_queries.flatten().int(), of_keys.flatten().int(), queries, capacity)
