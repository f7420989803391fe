"""PPO's four roles. They take and return plain data, and share no state, so each can live anywhere."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypeVarTuple

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.data.samples import Example, Prompt
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.models.labels import critic_label
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import scored_class
from kfp_rlhf.trainer.models.value import ValueModel, can_be_critic
from kfp_rlhf.trainer.parallel import Strategy, World
from kfp_rlhf.trainer.rl import scoring
from kfp_rlhf.trainer.rl.engine import start_engine
from kfp_rlhf.trainer.rl.experience import Experience, Rollout
from kfp_rlhf.trainer.rl.judges import ModelJudge
from kfp_rlhf.trainer.rl.weight_sync import weights_on_every_rank

Answers = TypeVarTuple("Answers")


class _Trained:
    strategy: Strategy

    def expect(self, tokens: float) -> bool:
        return self.strategy.expect(tokens)


class Actor(_Trained):
    def __init__(self, pretrained: Pretrained, settings: PpoSettings, strategy: Strategy) -> None:
        self.pretrained, self.settings, self.strategy = pretrained, settings, strategy
        engine_for = start_engine(pretrained, settings, strategy)
        torch.manual_seed(settings.seed)  # Each role seeds its own adapter, whatever else its process has built.
        self.model = LanguageModel.load(pretrained)
        # The reference is this model with its adapter off, so nothing but the adapter may learn.
        self.model.make_trainable(settings, adapter_only=True)
        self.learner = strategy.learner(self.model, settings)
        weights = functools.partial(weights_on_every_rank, self.learner)
        self.engine = engine_for(self.model, pretrained.renderer.stop_ids, weights)

    def generate(self, prompts: Sequence[Prompt], seed: Sequence[int], temperature: float | None = None) -> Rollout:
        temperature = temperature or self.settings.temperature
        replies = self.engine.at(temperature).sample([prompt.ids for prompt in prompts], seed)
        texts = [self.pretrained.renderer.text(reply.ids) for reply in replies]
        examples = [Example.of(prompt.ids, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
        return Rollout([prompt.messages for prompt in prompts], replies, texts, examples, temperature)

    def learn(self, minibatch: Sequence[Experience], pretraining: Sequence[Example], lr: float) -> Metrics:
        settings, device = self.settings, self.strategy.device
        actions = sum(episode.example.targets for episode in minibatch)
        targets = sum(example.targets for example in pretraining)

        def policy_loss(model: nn.Module, episodes: list[Experience]) -> dict[str, Tensor]:
            logprobs = model(pack([episode.example for episode in episodes], device), settings.temperature).logprobs
            old, advantages = (_joined(episodes, name, device) for name in ("logprobs", "advantages"))
            loss, clipped = losses.clipped_policy_loss(logprobs, old, advantages, settings.clip_range)
            loss = loss * _joined(episodes, "importance_weights", device)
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
        self.learner.export(lambda weights: self.model.export(self.pretrained, folder, weights))


class Critic(_Trained):
    def __init__(self, pretrained: Pretrained, settings: PpoSettings, strategy: Strategy) -> None:
        self.settings, self.strategy = settings, strategy
        torch.manual_seed(settings.seed)
        label = critic_label(pretrained.config.to_dict(), settings, pretrained.uri)
        self.model = ValueModel.start_from(pretrained, label)
        self.model.make_trainable(settings)
        self.learner = strategy.learner(self.model, settings)

    def values(self, rollout: Rollout) -> list[Tensor]:
        return scoring.values(self.model, rollout.examples, self.strategy)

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


class Reference:
    """The policy as it was before PPO: a frozen copy, or an actor that learns only an adapter, with that off."""

    def __init__(self, policy: Pretrained | Actor, settings: PpoSettings, strategy: Strategy) -> None:
        self.model = policy.model if isinstance(policy, Actor) else strategy.frozen(LanguageModel.load(policy))
        self.strategy = strategy

    def logprobs(self, rollout: Rollout) -> list[Tensor]:
        with self.model.without_adapter():
            return scoring.logprobs(self.model, rollout.examples, self.strategy, rollout.temperature)


class Reward(ModelJudge):
    def scores(self, rollout: Rollout) -> list[float]:
        return [score for [score] in self.compare(rollout.prompts, [[text] for text in rollout.texts])]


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
        scored_class(reward, job.settings.reward_label, "reward_label")
        if "critic_model" not in job.models:
            return cls(policy, reward, reward if can_be_critic(reward, policy) else policy)
        critic = Pretrained(job.models["critic_model"], max_length)
        if not can_be_critic(critic, policy):
            raise InputError(
                f"The critic model {critic.uri} cannot read the policy's tokens. It must be a decoder with the "
                f"tokenizer of {policy.uri}, and take {policy.renderer.max_length} tokens."
            )
        critic_label(critic.config.to_dict(), job.settings, critic.uri)
        return cls(policy, reward, critic)


@dataclass(frozen=True)
class Roles:
    """A role that lives elsewhere answers with a promise. Pass an answer on to another role, or to `wait`."""

    actor: Actor
    critic: Critic
    reference: Reference
    reward_model: Reward
    world: World  # The processes that run the algorithm.

    def wait(self, *answers: *Answers) -> tuple[*Answers]:
        """The answers themselves. Roles that live apart work side by side until this returns."""
        return answers

    @classmethod
    def together(cls, cast: Cast, settings: PpoSettings, strategy: Strategy) -> Self:
        """All four in each process."""
        actor = Actor(cast.policy, settings, strategy)
        reference = Reference(actor if settings.lora_rank else cast.policy, settings, strategy)
        reward_model = Reward(cast.reward, strategy, settings.reward_label, cast.policy.renderer.plain)
        return cls(actor, Critic(cast.critic, settings, strategy), reference, reward_model, strategy.world)


def _joined(episodes: Sequence[Experience], name: str, device: torch.device) -> Tensor:
    return torch.cat([getattr(episode, name) for episode in episodes]).to(device)
