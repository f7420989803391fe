"""Token-by-token decoding with a KV cache, for packed architectures and for all others."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_rlhf.trainer.data.batch import Batch, Shared, pack, spread
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.models.attention import Attend, within
from kfp_rlhf.trainer.models.kernels import unfused
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel import Run


class Decoder(ABC):
    """B sequences that grow together. Prompts are aligned at their ends, so all rows write the same column."""

    def __init__(self, model: LanguageModel, run: Run, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
        self.model, self.run = model, run
        self.prompts = prompts
        self.lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)  # [B]
        self.column = max(map(len, prompts))
        columns = torch.arange(self.column + max_new_tokens, device=model.device)
        self.visible = columns >= self.column - self.lengths[:, None]  # [B, capacity]

    @staticmethod
    def of(model: LanguageModel, run: Run, prompts: Sequence[list[int]], max_new_tokens: int) -> "Decoder":
        return (PackedDecoder if model.packed else PaddedDecoder)(model, run, prompts, max_new_tokens)

    @abstractmethod
    def prefill(self, micro_batch_tokens: int) -> Tensor:
        """The logits of each row's first token. -> [B, V]"""

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and give the logits of the next. [B] -> [B, V]"""
        self.column += 1
        logits = self.run(lambda: self._step(tokens[:, None], positions=self.lengths[:, None]))
        self.lengths = self.lengths + 1
        return logits

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows only, in this order."""
        self.lengths, self.visible = self.lengths[rows], self.visible[rows]

    @abstractmethod
    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor: ...


class PackedDecoder(Decoder):
    """Reads the prompts without padding, into a cache that is allocated once."""

    def prefill(self, micro_batch_tokens: int) -> Tensor:
        self.cache: dict[nn.Module, Tensor] = {}  # For each attention layer, keys and values: [2, B, Hkv, capacity, D]
        size = max(1, micro_batch_tokens // self.column)
        firsts = range(0, len(self.prompts), size)
        return torch.cat([self.run(functools.partial(self._read, first, size)) for first in firsts])

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for layer, cache in self.cache.items():
            cache[:, moved] = cache[:, rows[moved]]
            self.cache[layer] = cache[:, : len(rows)]

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        with unfused():
            return self.model.logits(self.model.body(tokens, positions, self._attend).last_hidden_state[:, 0])

    def _read(self, first: int, size: int) -> Tensor:
        batch = pack([Example.of(prompt, []) for prompt in self.prompts[first : first + size]], self.model.device)
        shared = self.model.shared(batch)
        output = self.model.body(shared.tokens[None], shared.positions[None], self._filling(batch, shared, first))
        return self.model.logits(spread(output.last_hidden_state[0], shared.origin)[batch.ends])

    def _filling(self, batch: Batch, shared: Shared, first_row: int) -> Attend:
        lengths = self.lengths[first_row : first_row + len(batch.segments)]
        rows = torch.repeat_interleave(lengths) + first_row
        columns = self.column - self.lengths[rows] + batch.positions
        attend_within = within(shared.segments)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if layer not in self.cache:
                size, capacity = self.visible.shape
                self.cache[layer] = key.new_zeros(2, size, key.shape[1], capacity, key.shape[3])
            for cache, new in zip(self.cache[layer], (key, value), strict=True):
                cache[rows, :, columns] = spread(new[0].transpose(0, 1), shared.origin)
            return attend_within(layer, query, key, value, scale)

        return attend

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = self.cache[layer][:, :, :, : self.column]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The query heads that share a key head stand in for positions, so the cache is never repeated.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        visible = self.visible[:, None, None, : self.column]
        return F.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale).reshape(query.shape)


class PaddedDecoder(Decoder):
    """The architecture's own cache, with the prompts padded on the left."""

    def prefill(self, micro_batch_tokens: int) -> Tensor:
        self.cache = None
        self.accepted = inspect.signature(self.model.model.forward).parameters
        rows = [[0] * (self.column - len(prompt)) + prompt for prompt in self.prompts]
        self.tokens = torch.tensor(rows, device=self.model.device)
        return self.run(self._logits)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self.tokens = self.tokens[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)

    def _step(self, tokens: Tensor, positions: Tensor) -> Tensor:
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        return self._logits()

    def _logits(self) -> Tensor:
        """Feeds the newest token, or all of them while there is no cache, which a few architectures never have."""
        model, mask, first = self.model.model, self.visible[:, : self.column].long(), self.cache is None
        optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        inputs = model.prepare_inputs_for_generation(
            self.tokens,
            next_sequence_length=None if first else 1,
            is_first_iteration=first,
            attention_mask=mask,
            cache=self.cache,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self.accepted},
        )
        output = model(**inputs)
        self.cache = output.get("cache")
        logits: Tensor = output.logits[:, -1]
        return logits.float()
