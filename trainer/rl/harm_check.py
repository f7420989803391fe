"""Keeps PPO from spoiling a policy that has little or nothing to choose between.

PPO learns from the difference between the scores of replies to one prompt. Where there is none, the advantages are the
critic's errors. Whitening scales those to a deviation of 1, and AdamW scales their gradient, however faint, to a step
of about `lr` in every weight.

The check misses damage that raises the score by more than the KL penalty takes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.data import Prompt
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.rl.experience import Buffer, make_experience
from kfp_rlhf.trainer.rl.roles import Roles

_CHECKING = 3  # Sets the check's random streams apart from those of the steps.
_REPLIES_CHECKED = 256
_SERVING_TEMPERATURE: float = PpoSettings.model_fields["temperature"].default
_LOW_ENTROPY = 0.2  # Nats a token.
# In units of the score, which is calibrated to a deviation of 1, or is a log-odds.
_ROUNDING, _SMALL_SPREAD, _TOLERATED_LOSS = 1e-4, 0.25, 0.01
_LEAST_KL_COEF = 0.01  # A reward model may not mind damage, and then only the KL shows it.


def offers_a_choice(buffer: Buffer) -> bool:
    """A rollout offers none if each reply is the likeliest one to its prompt, or if all replies have the same score."""
    if all(sum(episode.reply.logprobs) > math.log(0.5) for episode in buffer.episodes):
        return False
    scores = [episode.score for episode in buffer.episodes]
    return len(scores) == 1 or not math.isclose(min(scores), max(scores), abs_tol=_ROUNDING)


@dataclass
class HarmCheck:
    """Compares the trained policy with the one that PPO began with, if that one had little choice.

    One odd reply is enough for a full step, which may mend that reply or break all the others. Only the outcome tells.

    It samples no hotter than a model is served. Heat makes a certain policy slip, which looks like a choice, and
    training can then raise the reward of hot replies while it breaks those that users get.
    """

    roles: Roles
    prompts: Dataset[Prompt]
    settings: PpoSettings
    before: dict[str, float] | None = None

    def begin(self, prompts: Sequence[Prompt], buffer: Buffer) -> None:
        """Takes the first rollout, before any update."""
        little = self._has_little_choice(buffer)
        if not little and self.settings.temperature > _SERVING_TEMPERATURE:
            little = self._has_little_choice(self._as_served(prompts))
        if little:
            self.before = self._measure()

    def finds_harm(self, kl_coef: float) -> bool:
        """Whether PPO's own objective, the score less the KL penalty, has fallen."""
        if self.before is None:
            return False
        after = self._measure()
        # A lower temperature magnifies log-ratios, and the same drift should cost what it did in training.
        weight = max(kl_coef * self._temperature / self.settings.temperature, _LEAST_KL_COEF)
        return after["reward"] - self.before["reward"] - weight * (after["kl"] - self.before["kl"]) < -_TOLERATED_LOSS

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.before = state["before"]

    def _has_little_choice(self, buffer: Buffer) -> bool:
        if buffer.metrics()["entropy"] < _LOW_ENTROPY or _are_close([episode.score for episode in buffer.episodes]):
            return True
        # Scores may differ only because the prompts do. Then a prompt scores the same with its neighbour's reply.
        texts = buffer.rollout.texts
        scores = self.roles.rewards.score(buffer.rollout.prompts, list(itertools.pairwise([*texts, texts[0]])))
        return _are_close([own - other for own, other in scores if own is not None and other is not None] or [0.0])

    def _measure(self) -> dict[str, float]:
        """Always uses the same prompts and random numbers, so that luck cancels."""
        prompts = itertools.cycle(self.prompts.sample(_REPLIES_CHECKED, self.settings.seed))
        metrics = self._as_served(list(itertools.islice(prompts, _REPLIES_CHECKED))).metrics()
        return {name: metrics[name] for name in ("reward", "kl")}

    def _as_served(self, prompts: Sequence[Prompt]) -> Buffer:
        settings = self.settings.model_copy(update={"temperature": self._temperature})
        return make_experience(self.roles, prompts, 0.0, settings, (settings.seed, _CHECKING))

    @property
    def _temperature(self) -> float:
        return min(self.settings.temperature, _SERVING_TEMPERATURE)


def _are_close(scores: Sequence[float]) -> bool:
    """Whether the middle 80% of the scores lie close together."""
    low, high = np.quantile(scores, [0.1, 0.9])
    return bool(high - low < _SMALL_SPREAD)
