"""PPO's four roles. They take and return plain data, and share no state, so each could live anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.data.samples import Example, Prompt
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import scored_class
from kfp_rlhf.trainer.models.value import ValueModel, can_be_critic
from kfp_rlhf.trainer.parallel import Strategy
from kfp_rlhf.trainer.rl import scoring
from kfp_rlhf.trainer.rl.experience import Experience
from kfp_rlhf.trainer.rl.judges import Judge, ModelJudge
from kfp_rlhf.trainer.rl.sampler import Reply, Sampler


class Actor:
    def __init__(self, pretrained: Pretrained, settings: PpoSettings, strategy: Strategy) -> None:
        self.pretrained, self.settings, self.strategy = pretrained, settings, strategy
        self.model = LanguageModel.load(pretrained)
        # The reference is this model with its adapter off, so nothing but the adapter may learn.
        self.model.make_trainable(settings, adapter_only=True)
        self.learner = strategy.learner(self.model, settings)
        self.sampler = Sampler(self.model, pretrained.renderer.stop_ids, settings, strategy)

    def generate(self, prompts: Sequence[Prompt], seed: Sequence[int]) -> list[Reply]:
        return self.sampler.sample([prompt.ids for prompt in prompts], seed)

    def text(self, reply: Reply) -> str:
        return self.pretrained.renderer.text(reply.ids)

    def learn(self, minibatch: Sequence[Experience], pretraining: Sequence[Example], lr: float) -> Metrics:
        settings, device = self.settings, self.strategy.device
        actions = sum(episode.example.targets for episode in minibatch)
        targets = sum(example.targets for example in pretraining)

        def policy_loss(model: nn.Module, episodes: list[Experience]) -> dict[str, Tensor]:
            logprobs = model(pack([episode.example for episode in episodes], device), settings.temperature).logprobs
            old, advantages = (_joined(episodes, name, device) for name in ("logprobs", "advantages"))
            loss, clipped = losses.clipped_policy_loss(logprobs, old, advantages, settings.clip_range)
            terms = {"loss": loss, "clip_fraction": clipped, "ratio_gap": (logprobs - old).expm1().abs()}
            return {name: term.sum() / actions for name, term in terms.items()}

        def pretraining_loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
            loss = -model(pack(examples, device)).logprobs.sum() / targets
            return {"loss": settings.ptx_coef * loss, "ptx_loss": loss}

        figures = self.learner.backward(policy_loss, minibatch)
        figures["policy_loss"] = figures["loss"]
        if pretraining:
            mixed = self.learner.backward(pretraining_loss, pretraining)
            figures |= mixed | {"loss": figures["loss"] + mixed["loss"]}
        return figures | {"grad_norm": self.learner.step(lr)}

    def export(self, folder: Path) -> None:
        self.learner.gather()
        if self.strategy.world.is_leader:
            self.model.export(self.pretrained, folder)


class Critic:
    def __init__(self, pretrained: Pretrained, settings: PpoSettings, strategy: Strategy) -> None:
        self.settings, self.strategy = settings, strategy
        self.model = ValueModel.start_from(pretrained)
        self.model.make_trainable(settings)
        self.learner = strategy.learner(self.model, settings)

    def values(self, examples: Sequence[Example]) -> list[Tensor]:
        return scoring.values(self.model, examples, self.strategy)

    def learn(self, minibatch: Sequence[Experience], lr: float) -> Metrics:
        device = self.strategy.device
        actions = sum(episode.example.targets for episode in minibatch)

        def value_loss(model: nn.Module, episodes: list[Experience]) -> dict[str, Tensor]:
            values = model(pack([episode.example for episode in episodes], device))
            old, returns = (_joined(episodes, name, device) for name in ("values", "returns"))
            loss = losses.clipped_value_loss(values, old, returns, self.settings.value_clip_range)
            return {"loss": loss.sum() / actions}

        loss = self.learner.backward(value_loss, minibatch)["loss"]
        return {"value_loss": loss, "critic_grad_norm": self.learner.step(lr)}


@dataclass(frozen=True)
class Reference:
    """The policy as it was before PPO."""

    model: LanguageModel
    temperature: float
    strategy: Strategy

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        with self.model.without_adapter():
            return scoring.logprobs(self.model, examples, self.strategy, self.temperature)


class Cast(NamedTuple):
    """The models that the roles start from, opened and checked, with no weights loaded."""

    policy: Pretrained
    reward: Pretrained
    critic: Pretrained

    @classmethod
    def open(cls, job: Job[PpoSettings]) -> Self:
        max_length = job.settings.max_length
        policy = require_causal(Pretrained(job.models["model"], max_length, job.settings.chat_template))
        reward = Pretrained(job.models["reward_model"], max_length)
        scored_class(reward)
        if "critic_model" not in job.models:
            return cls(policy, reward, reward if can_be_critic(reward, policy) else policy)
        critic = Pretrained(job.models["critic_model"], max_length)
        if not can_be_critic(critic, policy):
            raise InputError(
                f"The critic model {critic.uri} cannot read the policy's tokens. It must be a decoder with the "
                f"tokenizer of {policy.uri}, and take {policy.renderer.max_length} tokens."
            )
        return cls(policy, reward, critic)


class Roles(NamedTuple):
    actor: Actor
    critic: Critic
    reference: Reference
    reward_model: Judge

    @classmethod
    def together(cls, cast: Cast, settings: PpoSettings, strategy: Strategy) -> Self:
        """All four in each process."""
        actor = Actor(cast.policy, settings, strategy)
        original = actor.model if settings.lora_rank else strategy.frozen(LanguageModel.load(cast.policy))
        reference = Reference(original, settings.temperature, strategy)
        reward_model = ModelJudge(cast.reward, strategy, plain=cast.policy.renderer.plain)
        return cls(actor, Critic(cast.critic, settings, strategy), reference, reward_model)


def _joined(episodes: Sequence[Experience], name: str, device: torch.device) -> Tensor:
    return torch.cat([getattr(episode, name) for episode in episodes]).to(device)
