"""Keeps PPO from spoiling a policy that has little or nothing to choose between.

PPO learns from the difference between the scores of replies to one prompt. Where there is none, the advantages are the
critic's errors. Whitening scales those to a deviation of 1, and AdamW scales their gradient, however faint, to a step
of about `lr` in every weight.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.data.samples import Prompt
from kfp_rlhf.trainer.rl.experience import Buffer
from kfp_rlhf.trainer.rl.roles import Roles
from kfp_rlhf.trainer.rl.rollout import make_experience

_CHECKING = 3  # Sets the check's random streams apart from those of the steps.
_REPLIES_CHECKED = 256
_LOW_ENTROPY = 0.2  # Nats a token.
# In units of the score, which is calibrated to a deviation of 1, or is a log-odds.
_ROUNDING, _SMALL_SPREAD, _TOLERATED_LOSS = 1e-4, 0.25, 0.01


def offers_a_choice(buffer: Buffer) -> bool:
    """A rollout does not if each reply is the likeliest one to its prompt, or if all replies have the same score."""
    if all(sum(episode.reply.logprobs) > math.log(0.5) for episode in buffer.episodes):
        return False
    scores = [episode.score for episode in buffer.episodes]
    return len(scores) == 1 or not math.isclose(min(scores), max(scores), abs_tol=_ROUNDING)


@dataclass
class HarmCheck:
    """Compares the trained policy with the one that PPO began with, if that one had little choice.

    One odd reply is enough for a full step, which may mend that reply or break all the others. Only the outcome tells.
    """

    roles: Roles
    prompts: Dataset[Prompt]
    renderer: Renderer
    settings: PpoSettings
    before: dict[str, float] | None = None

    def begin(self, prompts: Sequence[Prompt], buffer: Buffer) -> None:
        """Takes the first rollout, before any update."""
        if self._has_little_choice(prompts, buffer):
            self.before = self._measure()

    def finds_harm(self, kl_coef: float) -> bool:
        """Whether PPO's own objective, the score less the KL penalty, has fallen."""
        if self.before is None:
            return False
        after = self._measure()
        return after["reward"] - self.before["reward"] - kl_coef * (after["kl"] - self.before["kl"]) < -_TOLERATED_LOSS

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.before = state["before"]

    def _has_little_choice(self, prompts: Sequence[Prompt], buffer: Buffer) -> bool:
        if buffer.figures()["entropy"] < _LOW_ENTROPY or _are_close([episode.score for episode in buffer.episodes]):
            return True
        # Scores may differ only because the prompts do. Then a prompt scores the same with its neighbour's reply.
        texts = [self.renderer.text(episode.reply.ids) for episode in buffer.episodes]
        pairs = list(itertools.pairwise([*texts, texts[0]]))
        [scores] = self.roles.wait(self.roles.reward_model.compare([prompt.messages for prompt in prompts], pairs))
        return _are_close([own - other for own, other in scores])

    def _measure(self) -> dict[str, float]:
        """Always on the same prompts and random numbers, so that luck cancels."""
        seed = self.settings.seed
        prompts = list(itertools.islice(itertools.cycle(self.prompts.sample(_REPLIES_CHECKED, seed)), _REPLIES_CHECKED))
        figures = make_experience(self.roles, prompts, 0.0, self.settings, (seed, _CHECKING)).figures()
        return {name: figures[name] for name in ("reward", "kl")}


def _are_close(scores: Sequence[float]) -> bool:
    """All but a few."""
    low, high = np.quantile(scores, [0.1, 0.9])
    return bool(high - low < _SMALL_SPREAD)
