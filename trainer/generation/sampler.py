"""Sampling replies from exactly the distribution that training scores: softmax(logits / temperature)."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kfp_rlhf.trainer.config import SamplingSettings
from kfp_rlhf.trainer.data.batch import to_device
from kfp_rlhf.trainer.errors import NotFinite
from kfp_rlhf.trainer.generation.decoding import Decoder, PackedDecoder, PaddedDecoder, Work
from kfp_rlhf.trainer.generation.served import ServedSampling, Shape
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.weights import Weights
from kfp_rlhf.trainer.parallel import Strategy, World

# Reading tokens makes the host wait for a GPU. A CPU gains more by dropping finished rows at once.
_STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 16}

Prompts = Sequence[list[int]]
Advance = Callable[[int], None] | None  # It is told how many more replies are finished.


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # Through the stop token, if one came.
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    stopped: bool = False
    engine_logprobs: list[float] = field(default_factory=list)  # From an engine with its own copy of the model.

    def extend(self, ids: list[int], logprobs: list[float], entropies: list[float], stop_ids: Collection[int]) -> None:
        for token, logprob, entropy in zip(ids, logprobs, entropies, strict=True):
            if self.stopped:
                return
            if math.isnan(logprob):
                raise NotFinite("The model's logits are not finite.")
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.entropies.append(entropy)
            self.stopped = token in stop_ids


class _Draft(NamedTuple):
    """A reply that is being written, in one of the decoder's rows."""

    reply: Reply
    stream: np.random.Generator
    shape: Shape | None


@dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    stop_ids: Sequence[int]
    settings: SamplingSettings
    strategy: Strategy
    served: ServedSampling | None = None  # For an evaluation. Its options take the place of the temperature.

    def update_weights(self, weights: Weights) -> None:
        """Does nothing, because the sampler runs the model that is being trained."""

    def sample(
        self, prompts: Prompts, seed: Sequence[int], temperature: float | None = None, advance: Advance = None
    ) -> list[Reply]:
        """A reply to each prompt. Its random stream comes from `seed` and its index, not from its rank or batch."""
        world, most = self.strategy.world, self.settings.max_new_tokens
        temperature = 1.0 if self.served else temperature or self.settings.temperature
        mine = share_prompts(world, prompts, most)
        work = Work([prompts[index] for index in mine], most, min(self.settings.sampler_batch_size, len(mine)))
        with self.strategy.decoding(self.model, work.size * work.capacity) as decoding, self.model.autocast():
            drafts = [self._draft(prompts[index], [*seed, index]) for index in mine]
            decoder = (PackedDecoder if self.model.packed else PaddedDecoder)(self.model, decoding, work)
            for finished in self._decode(decoder, work.prompts, drafts, temperature):
                if advance:
                    advance(finished * world.size)
        return world.collect({index: draft.reply for index, draft in zip(mine, drafts, strict=True)})

    def _draft(self, prompt: list[int], seed: Sequence[int]) -> _Draft:
        shape = self.served.shape(prompt, self.stop_ids, self.model.device) if self.served else None
        return _Draft(Reply(), np.random.default_rng(seed), shape)

    def _decode(self, decoder: Decoder, prompts: Prompts, drafts: list[_Draft], temperature: float) -> Iterator[int]:
        """Write each draft. A finished one gives its row to a waiting prompt. Yields how many have just finished."""
        most, stop_ids = self.settings.max_new_tokens, frozenset(self.stop_ids)
        live: list[_Draft] = []
        known = slice(self.model.known_ids)
        started, tokens = 0, torch.empty(0)
        while live or started < len(drafts):
            logits = [decoder.advance(tokens)] if live else []
            room = decoder.free_rows(len(prompts[started])) if started < len(drafts) else 0  # The longest come first.
            if admitted := drafts[started : started + room]:
                logits.append(decoder.admit(prompts[started : started + len(admitted)]))
                live, started = live + admitted, started + len(admitted)

            streams = [draft.stream for draft in live]
            first = torch.cat(logits) if len(logits) > 1 else logits[0]
            burst = min(_STEPS_BETWEEN_READS[self.model.device.type], *(most - len(each.reply.ids) for each in live))
            if self.served:  # Its options read the reply so far, so each token is read at once.
                shaped = [shape(reply.ids, row) for (reply, _, shape), row in zip(live, first, strict=True) if shape]
                first, burst = torch.stack(shaped), 1
            steps = [_choose(first[:, known], temperature, streams)]
            while len(steps) < burst:
                steps.append(_choose(decoder.advance(steps[-1][0])[:, known], temperature, streams))
            columns = (torch.stack(column, dim=1).tolist() for column in zip(*steps, strict=True))
            for draft, *written in zip(live, *columns, strict=True):
                draft.reply.extend(*written, stop_ids=stop_ids)

            rows, tokens = _compact([not reply.stopped and len(reply.ids) < most for reply, *_ in live]), steps[-1][0]
            if len(rows) < len(live):
                yield len(live) - len(rows)
                decoder.keep(rows)
                live, tokens = [live[row] for row in rows], tokens[rows]


def share_prompts(world: World, prompts: Prompts, new_tokens: int) -> list[int]:
    """This rank's prompts, longest first. Copies of one stay together, as far as that leaves work for every rank."""
    size = -(-len(prompts) // world.size)
    runs = [list(run) for _, run in itertools.groupby(range(len(prompts)), key=prompts.__getitem__)]
    runs = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    mine = world.share([len(run) * (len(prompts[run[0]]) + new_tokens) for run in runs])
    return sorted((index for run in mine for index in runs[run]), key=lambda index: -len(prompts[index]))


def _choose(logits: Tensor, temperature: float, streams: list[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's next token, its log-probability, and the entropy of the choice. [B, V] -> [B], [B], [B]"""
    logprobs = (logits / temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    tokens = draw(probabilities, streams)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return tokens, chosen, -probabilities.mul_(logprobs.clamp_(min=-1e4)).sum(-1)


def draw(probabilities: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """One token a row, each from its own stream. [B, V] -> [B]

    An exponential race (the Gumbel-max trick) picks a block of the vocabulary, and another a token in it. That is exact
    and takes 2 sqrt(V) random numbers. Rounding almost never changes its result, as it would that of a cumulative sum,
    so a reply is the same in any batch.
    """
    size, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(probabilities, (0, side * side - vocabulary)).view(size, side, side)
    times = np.stack([stream.standard_exponential((2, side)) for stream in streams], dtype=np.float32)
    speeds = to_device(1 / times.clip(min=1e-30), blocks.device)
    block = (blocks.sum(-1) * speeds[:, 0]).argmax(-1)
    return block * side + (blocks[torch.arange(size, device=block.device), block] * speeds[:, 1]).argmax(-1)


def _compact(alive: list[bool]) -> list[int]:
    """The living rows, with the last ones filling the gaps, so that little of the cache moves."""
    count = sum(alive)
    fillers = [row for row in range(count, len(alive)) if alive[row]]
    return [row if alive[row] else fillers.pop() for row in range(count)]
