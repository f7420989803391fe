"""The losses of PPO's actor and critic over a minibatch. Each is a mean over tokens, however the minibatch is cut."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.parallel import Loss
from kfp_rlhf.trainer.rl.experience import Experience


def policy_loss(settings: PpoSettings, minibatch: list[Experience], device: torch.device) -> Loss[Experience]:
    actions = sum(episode.example.targets for episode in minibatch)

    def loss(model: nn.Module, episodes: list[Experience]) -> dict[str, Tensor]:
        logprobs = model(pack([episode.example for episode in episodes], device), settings.temperature).logprobs
        old, advantages = (_joined(episodes, name, device) for name in ("logprobs", "advantages"))
        surrogate, clipped = losses.clipped_policy_loss(logprobs, old, advantages, settings.clip_range)
        weighted = surrogate * _joined(episodes, "importance_weights", device)
        terms = {"loss": weighted, "clip_fraction": clipped, "ratio_gap": (logprobs - old).expm1().abs()}
        means = {name: term.sum() / actions for name, term in terms.items()}
        return means | {"policy_loss": means["loss"]}

    return loss


def pretraining_loss(settings: PpoSettings, conversations: list[Example], device: torch.device) -> Loss[Example]:
    targets = sum(example.targets for example in conversations)

    def loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        cross_entropy = -model(pack(examples, device)).logprobs.sum() / targets
        return {"loss": settings.ptx_coef * cross_entropy, "ptx_loss": cross_entropy}

    return loss


def value_loss(settings: PpoSettings, minibatch: list[Experience], device: torch.device) -> Loss[Experience]:
    actions = sum(episode.example.targets for episode in minibatch)

    def loss(model: nn.Module, episodes: list[Experience]) -> dict[str, Tensor]:
        values = model(pack([episode.example for episode in episodes], device))
        old, returns = (_joined(episodes, name, device) for name in ("values", "returns"))
        return {"loss": losses.clipped_value_loss(values, old, returns, settings.value_clip_range).sum() / actions}

    return loss


def _joined(episodes: Sequence[Experience], name: str, device: torch.device) -> Tensor:
    return torch.cat([getattr(episode, name) for episode in episodes]).to(device)
