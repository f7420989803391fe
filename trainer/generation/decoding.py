"""Token-by-token decoding with a KV cache, for packed architectures and for all others."""

import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin

from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack, spread, to_device
from kfp_rlhf.trainer.generation.kv_cache import CacheOptions, KvCache, copy_rows
from kfp_rlhf.trainer.generation.shared_kv_cache import SharedKvCache, are_in_groups
from kfp_rlhf.trainer.generation.step_runners import CpuStep, CudaGraphStep
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel.strategy import Decoding

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # The releases of transformers differ.


class Work(NamedTuple):
    """All that a decoder will be given."""

    prompts: Sequence[list[int]]
    new_tokens: int
    size: int  # The most rows at once.

    @property
    def capacity(self) -> int:
        """The most tokens in a row."""
        return self.new_tokens + max(map(len, self.prompts), default=0)


class Decoder(ABC):
    """The B sequences that are being written are its first rows."""

    def __init__(self, model: LanguageModel, decoding: Decoding, work: Work) -> None:
        self.model, self.run, self.size, self.capacity = model, decoding.run, work.size, work.capacity
        self.micro_batch_tokens = decoding.micro_batch_tokens
        self.prompts: list[list[int]] = []  # Each row's.

    @abstractmethod
    def free_rows(self, longest: int) -> int:
        """How many prompts of up to this length it should be given now."""

    @abstractmethod
    def admit(self, prompts: Sequence[list[int]]) -> Tensor:
        """Start a row for each prompt, after those that there are. Gives the logits of its first token. -> [N, V]"""

    @abstractmethod
    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and give the logits of the next. [B] -> [B, V]"""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows only, in this order."""
        self.prompts = [self.prompts[row] for row in rows]


class PackedDecoder(Decoder):
    """Continuous batching: rows start and end on their own, and prompts are read without padding.

    On a GPU every step computes all `size` rows, so that its shapes are fixed and it replays as a CUDA graph. A CPU
    computes only the rows and columns that are in use.
    """

    def __init__(self, model: LanguageModel, decoding: Decoding, work: Work) -> None:
        super().__init__(model, decoding, work)
        self.fixed_shapes = _has_fixed_shapes(model.device) and not model.drops_tokens
        self.runner: Callable[[Callable[[], Tensor]], Tensor] = operator.call
        if self.fixed_shapes and decoding.local:
            self.runner = CudaGraphStep()
        elif model.device.type == "cpu":
            self.runner = CpuStep(model, self.size, decoding.local)
        options = CacheOptions(self.size, model.device, model.has_flash_attention, self.fixed_shapes)
        self.cache: KvCache | SharedKvCache = KvCache(options, self.capacity)
        if are_in_groups(work.prompts):
            self.cache = SharedKvCache(options, work.prompts, work.new_tokens)
        self.tokens, self.positions = torch.zeros(2, self.size, dtype=torch.long, device=model.device)
        self.first_logits = torch.empty(self.size, model.vocab_size, device=model.device)

    def free_rows(self, longest: int) -> int:
        """Reading prompts takes a pass of its own, which a few rows are not worth."""
        free = self.size - len(self.prompts)
        return free if 8 * free >= self.size else 0

    def admit(self, prompts: Sequence[list[int]]) -> Tensor:
        """A prompt that several rows have is read once."""
        new = range(len(self.prompts), len(self.prompts) + len(prompts))
        self.prompts += prompts
        holders: dict[tuple[int, ...], int] = {}
        sources = [holders.setdefault(tuple(prompt), row) for row, prompt in enumerate(self.prompts)]
        for rows in self._passes([row for row in new if sources[row] == row]):
            self.first_logits[self._indices(rows)] = self.run(functools.partial(self._read, rows))
        moves = [(sources[row], row) for row in new]
        self.cache.share(moves, max(map(len, prompts)))
        copy_rows([self.first_logits], moves)
        self.positions[new.start : new.stop] = self._indices([len(prompt) for prompt in prompts])
        return self.first_logits[new.start : new.stop]

    def advance(self, tokens: Tensor) -> Tensor:
        self.tokens[: len(tokens)] = tokens
        logits = self.run(functools.partial(self.runner, self._step))
        self.positions[: len(tokens)] += 1
        return logits[: len(tokens)]

    def keep(self, rows: Sequence[int]) -> None:
        super().keep(rows)
        moves = [(source, target) for target, source in enumerate(rows)]
        self.cache.keep(moves, self._columns())
        copy_rows([self.positions, self.first_logits], moves)
        self.positions[len(rows) :] = 0

    def _step(self) -> Tensor:
        """The rows' tokens lie side by side, as a packed batch's do, so fused blocks need no program of their own."""
        rows = self.size if self.fixed_shapes else len(self.prompts)
        tokens, positions = self.tokens[:rows], self.positions[:rows]
        output = self.model.body(tokens[None], positions[None], self.cache.appending(positions, self._columns()))
        return self.model.logits(output.last_hidden_state[0])

    def _columns(self) -> int:
        return self.capacity if self.fixed_shapes else int(self.positions.max()) + 1

    def _passes(self, rows: list[int]) -> list[list[int]]:
        passes: list[list[int]] = []
        room = 0
        for row in rows:
            if len(self.prompts[row]) > room:
                passes.append([])
                room = self.micro_batch_tokens
            passes[-1].append(row)
            room -= len(self.prompts[row])
        return passes

    def _read(self, rows: list[int]) -> Tensor:
        """Put these rows' prompts in the cache. Returns the logits that follow each. -> [N, V]"""
        prompts = [self.prompts[row] for row in rows]
        batch = pack([Example.of(prompt, []) for prompt in prompts], self.model.device)
        tokens, positions, segments, origin = self.model.shared(batch)
        lengths = {row: len(self.prompts[row]) for row in rows}
        attend = self.cache.filling(self.model.packed_attention(segments), lengths, batch.positions, origin)
        states = self.model.body(tokens[None], positions[None], attend).last_hidden_state[0]
        return self.model.logits(spread(states, origin)[self._indices(batch.ends)])

    def _indices(self, values: object) -> Tensor:
        return to_device(np.array(values, np.int64), self.model.device)


class PaddedDecoder(Decoder):
    """The architecture's own cache, with the prompts padded on the left. Its rows must start together."""

    def __init__(self, model: LanguageModel, decoding: Decoding, work: Work) -> None:
        super().__init__(model, decoding, work)
        self.accepted = inspect.signature(model.model.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.accepted), "")

    def free_rows(self, longest: int) -> int:
        """One pass reads all the prompts. Without a cache, each later pass reads them again, with their replies."""
        width = longest if self.cache_name else self.capacity
        return 0 if self.prompts else min(self.size, max(1, self.micro_batch_tokens // width))

    def admit(self, prompts: Sequence[list[int]]) -> Tensor:
        self.prompts, self.cache = list(prompts), None
        width, device = max(map(len, prompts)), self.model.device
        self.tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        self.mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        return self.run(self._logits)

    def advance(self, tokens: Tensor) -> Tensor:
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)
        self.mask = torch.cat([self.mask, torch.ones_like(tokens[:, None])], dim=1)
        return self.run(self._logits)

    def keep(self, rows: Sequence[int]) -> None:
        super().keep(rows)
        kept = self.tokens.new_tensor(rows)
        self.tokens, self.mask = self.tokens[kept], self.mask[kept]
        if rows and self.cache is not None:
            self.cache.reorder_cache(kept)

    def _logits(self) -> Tensor:
        """Feeds the newest token, or all of them while there is no cache, which a few architectures never have."""
        model, longrope = self.model.model, self.model.longrope
        prepare = model.prepare_inputs_for_generation
        if longrope:
            longrope.expect(self.mask)
            if (self.mask.sum(-1) == longrope.limit + 1).any():  # That row's cached keys have the short rotations.
                self.cache = None
            # Phi-3's own would drop the cache by the width of all rows, and then feed only the newest token.
            prepare = functools.partial(GenerationMixin.prepare_inputs_for_generation, model)
        first = self.cache is None
        optional = {"position_ids": (self.mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        optional[self.cache_name] = self.cache
        inputs = prepare(
            self.tokens,
            next_sequence_length=None if first else 1,
            is_first_iteration=first,
            attention_mask=self.mask,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self.accepted},
        )
        output = model(**inputs)
        self.cache = output.get(self.cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits.float()


def _has_fixed_shapes(device: torch.device) -> bool:
    return device.type == "cuda"
