"""The experience maker: from prompts to advantages."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.data.samples import Prompt
from kfp_rlhf.trainer.generation.mismatch import importance_weights
from kfp_rlhf.trainer.rl.experience import Buffer, Experience
from kfp_rlhf.trainer.rl.roles import Roles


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
    return Buffer(episodes, settings.importance_cap)
