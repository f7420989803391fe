"""The models that PPO's four roles start from."""

import functools
from typing import NamedTuple, Self

from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.models.language import require_causal
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.value import can_be_critic, require_critic
from kfp_rlhf.trainer.rl.roles import Actor, Critic, Reference, RoleSpec, Scorer
from kfp_rlhf.trainer.runtime.job import Job


class PpoModels(NamedTuple):
    """The models, opened and checked. No weights are loaded yet."""

    policy: Pretrained
    reward: Pretrained
    critic: Pretrained

    @classmethod
    def open(cls, job: Job[PpoSettings]) -> Self:
        max_length = job.settings.max_length
        policy = require_causal(Pretrained.rendering(job.models["model"], job.settings))
        reward = Pretrained(job.models["reward_model"], max_length)
        if "critic_model" not in job.models:
            return cls(policy, reward, reward if can_be_critic(reward, policy) else policy)
        return cls(policy, reward, require_critic(Pretrained(job.models["critic_model"], max_length), policy))

    def role_specs(self, settings: PpoSettings) -> dict[str, RoleSpec]:
        scorer = functools.partial(Scorer, label=settings.reward_label, plain=self.policy.renderer.plain)
        critic = functools.partial(Critic, label=settings.critic_label(self.critic.config.to_dict(), self.critic.uri))
        return {
            "actor": RoleSpec(Actor, self.policy),
            "reference": RoleSpec(Reference, self.policy),
            "reward_model": RoleSpec(scorer, self.reward),
            "critic": RoleSpec(critic, self.critic),
        }
