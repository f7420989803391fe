"""Sampling replies from exactly the distribution that training scores: softmax(logits / temperature)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kfp_rlhf.trainer.config.common import SamplingSettings
from kfp_rlhf.trainer.errors import NotFinite
from kfp_rlhf.trainer.models.grouped import experts_cast_once
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel import Run, Strategy
from kfp_rlhf.trainer.rl.decoding import Decoder


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # Through the stop token, if one came.
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    stopped: bool = False


@dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    stop_ids: Sequence[int]
    settings: SamplingSettings
    strategy: Strategy

    def sample(
        self, prompts: Sequence[list[int]], seed: Sequence[int], advance: Callable[[int], None] = lambda count: None
    ) -> list[Reply]:
        """A reply to each prompt. Its random stream comes from `seed` and its index, not from its rank or batch."""
        world, size = self.strategy.world, self.settings.sampler_batch_size
        mine = world.share([len(prompt) for prompt in prompts])
        replies: dict[int, Reply] = {}
        with self.strategy.passes(self.model) as run, self.model.autocast(), experts_cast_once():
            for group in (mine[start : start + size] for start in range(0, len(mine), size)):
                streams = [np.random.default_rng([*seed, index]) for index in group]
                replies.update(zip(group, self._decode(run, [prompts[index] for index in group], streams), strict=True))
                advance(len(group) * world.size)
        return world.collect(replies)

    def _decode(self, run: Run, prompts: list[list[int]], streams: list[np.random.Generator]) -> list[Reply]:
        replies = [Reply() for _ in prompts]
        live = list(range(len(prompts)))  # The reply that each of the decoder's rows writes.
        decoder = Decoder.of(self.model, run, prompts, self.settings.max_new_tokens)
        logits = decoder.prefill(self.strategy.micro_batch_tokens)
        for length in range(1, self.settings.max_new_tokens + 1):
            logprobs = (logits / self.settings.temperature).log_softmax(-1)
            probabilities = logprobs.exp()
            tokens = draw(probabilities, [streams[index] for index in live])
            chosen = logprobs.gather(1, tokens[:, None])[:, 0]
            entropies = -torch.linalg.vecdot(probabilities, logprobs.clamp(min=-1e4))
            for index, token, logprob, entropy in zip(
                live, tokens.tolist(), chosen.tolist(), entropies.tolist(), strict=True
            ):
                if math.isnan(logprob):
                    raise NotFinite("The model's logits are not finite.")
                reply = replies[index]
                reply.ids.append(token)
                reply.logprobs.append(logprob)
                reply.entropies.append(entropy)
                reply.stopped = token in self.stop_ids

            rows = _compact([not replies[index].stopped for index in live])
            if not rows or length == self.settings.max_new_tokens:
                break
            if len(rows) < len(live):
                decoder.keep(torch.tensor(rows, device=tokens.device))
                live, tokens = [live[row] for row in rows], tokens[rows]
            logits = decoder.advance(tokens)
        return replies


def draw(probabilities: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """One token a row, each from its own stream. [B, V] -> [B]

    An exponential race (the Gumbel-max trick) picks a block of the vocabulary, and another a token in it. That is exact
    and takes 2 sqrt(V) random numbers. Unlike inverting a cumulative sum, it is all but deaf to rounding, so a reply is
    the same in any batch.
    """
    size, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(probabilities, (0, side * side - vocabulary)).view(size, side, side)
    times = np.stack([stream.standard_exponential((2, side)) for stream in streams])
    speeds = 1 / torch.as_tensor(times, dtype=torch.float32, device=blocks.device).clamp(min=1e-30)
    block = (blocks.sum(-1) * speeds[:, 0]).argmax(-1)
    return block * side + (blocks[torch.arange(size), block] * speeds[:, 1]).argmax(-1)


def _compact(alive: list[bool]) -> list[int]:
    """The living rows, with the last ones filling the gaps, so that little of the cache moves."""
    count = sum(alive)
    fillers = [row for row in range(count, len(alive)) if alive[row]]
    return [row if alive[row] else fillers.pop() for row in range(count)]
