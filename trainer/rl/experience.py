"""What PPO learns from, and the buffer that deals it out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor

from kfp_rlhf.trainer.data.records import Metrics, PromptRow
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.generation.mismatch import gap_metrics
from kfp_rlhf.trainer.generation.sampler import Reply


@dataclass(frozen=True)
class Rollout:
    """What the actor wrote, in each form that another role reads. Every list has one entry a prompt."""

    prompts: list[PromptRow]
    replies: list[Reply]
    texts: list[str]
    examples: list[Example]
    temperature: float


@dataclass(frozen=True)
class Experience:
    """One episode: a prompt and a reply of L actions. Every tensor is [L]."""

    example: Example  # Its mask is the action mask.
    reply: Reply
    score: float  # The reward model's, less any no-stop penalty.
    logprobs: Tensor
    importance_weights: Tensor  # They correct for a rollout engine whose probabilities are not the trainer's.
    reference_logprobs: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor

    def __len__(self) -> int:
        return len(self.example)


@dataclass(frozen=True)
class Buffer:
    """A whole rollout. Every rank holds the same one, and learns from its share of each minibatch."""

    episodes: list[Experience]
    importance_cap: float | None = None

    def minibatches(self, size: int, epochs: int, seed: Sequence[int]) -> Iterator[list[Experience]]:
        random = np.random.default_rng(seed)
        for _ in range(epochs):
            order = random.permutation(len(self.episodes))
            for start in range(0, len(order), size):
                yield [self.episodes[index] for index in order[start : start + size]]

    def metrics(self) -> Metrics:
        episodes = self.episodes
        return {
            "reward": fmean(episode.score for episode in episodes),
            "kl": fmean((episode.logprobs - episode.reference_logprobs).sum().item() for episode in episodes),
            "entropy": fmean(entropy for episode in episodes for entropy in episode.reply.entropies),
            "stop_rate": fmean(episode.reply.stopped for episode in episodes),
            "response_length": fmean(episode.example.targets for episode in episodes),
            "tokens": sum(map(len, episodes)),
            **gap_metrics([episode.reply for episode in episodes], self.importance_cap),
        }
