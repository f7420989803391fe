"""PPO's experience maker, which goes from prompts to advantages, and the buffer that cuts them into minibatches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.data import Example, Prompt
from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.generation.mismatch import gap_metrics, importance_weights
from kfp_rlhf.trainer.generation.sampler import Reply
from kfp_rlhf.trainer.rl.roles import Roles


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
    cut_thoughts: int = 0  # Replies that were cut before their answer began.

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


def make_experience(
    roles: Roles, prompts: Sequence[Prompt], kl_coef: float, settings: PpoSettings, seed: Sequence[int]
) -> Buffer:
    rollout = roles.actor.generate(prompts, seed, settings.temperature)
    rollout, scores, reference_logprobs, all_values = roles.wait(
        rollout, roles.reward_model.scores(rollout), roles.reference.logprobs(rollout), roles.critic.values(rollout)
    )

    episodes = []
    for example, reply, score, reference, values in zip(
        rollout.examples, rollout.replies, scores, reference_logprobs, all_values, strict=True
    ):
        score -= 0.0 if reply.stopped else settings.no_stop_penalty
        logprobs = torch.tensor(reply.logprobs)  # The trainer's, whichever engine wrote the reply.
        weights = importance_weights(reply, settings.importance_cap)
        rewards = losses.token_rewards(score, logprobs, reference, kl_coef)
        advantages = losses.gae(rewards, values, settings.gamma, settings.gae_lambda)
        returns = advantages + values
        episodes.append(Experience(example, reply, score, logprobs, weights, reference, values, returns, advantages))

    advantages = torch.cat([episode.advantages for episode in episodes])
    whitened = losses.whiten(advantages).split([example.targets for example in rollout.examples])
    # A view would take the whole rollout's storage along wherever it is sent.
    episodes = [replace(episode, advantages=own.clone()) for episode, own in zip(episodes, whitened, strict=True)]
    pairs = zip(rollout.replies, rollout.texts, strict=True)
    cut_thoughts = sum(not reply.stopped and Answer.of(text).is_only_thought for reply, text in pairs)
    return Buffer(episodes, settings.importance_cap, cut_thoughts)
