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

# Reading tokens makes the host wait for a GPU. A CPU gains more by dropping finished rows at once.
_STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 16}


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)  # Through the stop token, if one came.
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    stopped: bool = False

    def extend(self, ids: list[int], logprobs: list[float], entropies: list[float], stop_ids: Sequence[int]) -> None:
        for token, logprob, entropy in zip(ids, logprobs, entropies, strict=True):
            if self.stopped:
                return
            if math.isnan(logprob):
                raise NotFinite("The model's logits are not finite.")
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.entropies.append(entropy)
            self.stopped = token in stop_ids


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
        mine = world.share([len(prompt) + self.settings.max_new_tokens for prompt in prompts])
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
        burst = _STEPS_BETWEEN_READS[logits.device.type]
        for start in range(0, self.settings.max_new_tokens, burst):
            count = min(burst, self.settings.max_new_tokens - start)
            own = [streams[index] for index in live]
            steps = [self._choose(logits, own)]
            for _ in range(count - 1):
                steps.append(self._choose(decoder.advance(steps[-1][0]), own))
            columns = (torch.stack(column, dim=1).tolist() for column in zip(*steps, strict=True))
            for index, *written in zip(live, *columns, strict=True):
                replies[index].extend(*written, stop_ids=self.stop_ids)

            rows, tokens = _compact([not replies[index].stopped for index in live]), steps[-1][0]
            if not rows or start + count == self.settings.max_new_tokens:
                break
            if len(rows) < len(live):
                decoder.keep(torch.tensor(rows, device=tokens.device))
                live, tokens = [live[row] for row in rows], tokens[rows]
            logits = decoder.advance(tokens)
        return replies

    def _choose(self, logits: Tensor, streams: list[np.random.Generator]) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's next token, its log-probability, and the entropy of the choice. [B, V] -> [B], [B], [B]"""
        logprobs = (logits / self.settings.temperature).log_softmax(-1)
        probabilities = logprobs.exp()
        tokens = draw(probabilities, streams)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        return tokens, chosen, -torch.linalg.vecdot(probabilities, logprobs.clamp_(min=-1e4))


def draw(probabilities: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """One token a row, each from its own stream. [B, V] -> [B]

    An exponential race (the Gumbel-max trick) picks a block of the vocabulary, and another a token in it. That is exact
    and takes 2 sqrt(V) random numbers. Unlike inverting a cumulative sum, it is all but deaf to rounding, so a reply is
    the same in any batch.
    """
    size, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = F.pad(probabilities, (0, side * side - vocabulary)).view(size, side, side)
    times = torch.from_numpy(np.stack([stream.standard_exponential((2, side)) for stream in streams])).float()
    speeds = 1 / times.to(blocks.device, non_blocking=True).clamp(min=1e-30)
    block = (blocks.sum(-1) * speeds[:, 0]).argmax(-1)
    return block * side + (blocks[torch.arange(size, device=block.device), block] * speeds[:, 1]).argmax(-1)


def _compact(alive: list[bool]) -> list[int]:
    """The living rows, with the last ones filling the gaps, so that little of the cache moves."""
    count = sum(alive)
    fillers = [row for row in range(count, len(alive)) if alive[row]]
    return [row if alive[row] else fillers.pop() for row in range(count)]
