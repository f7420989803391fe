"""The settings of evaluation, and of the two gates."""

from typing import Annotated, ClassVar

from pydantic import Field

from kfp_rlhf.trainer.config.base import Settings, Uri, Use
from kfp_rlhf.trainer.config.rollout import RolloutSettings


class RewardGateSettings(Settings):
    """What a reward model must show before PPO starts. It must always beat chance by its 95% interval."""

    min_accuracy: float = Field(0.5, ge=0, le=1)
    """The least held-out accuracy."""
    min_margin_over_longer: float | None = Field(None, ge=-1, le=1)
    """The least by which the accuracy must be above that of "longer wins", such as 0.02."""
    min_pairs: int = Field(20, ge=1)
    """The fewest held-out pairs."""


class EvaluateSettings(RolloutSettings):
    """Compare a candidate with a baseline on held-out prompts, and say whether it may be promoted."""

    stage: ClassVar[str] = "evaluate"

    baseline: Annotated[Uri, Use.MODEL]
    """The model to beat."""
    base: Annotated[Uri | None, Use.MODEL] = None
    """A model that the candidate must also not lose to. A recipe that promotes gives its base model."""
    judge: Annotated[Uri, Use.MODEL]
    """What scores both sides: a reward model, any sequence classifier, or a Python function as FILE.py:NAME."""
    judge_label: str | None = None
    """A classifier's class of good replies, whose log-odds are the score, or `not:CLASS` for a class of bad ones."""
    heldout_fraction: float = Field(0.0, ge=0, lt=1)
    """Evaluate on this held-out share of a raw file; 0 takes the whole file. A prepared artifact keeps its split."""
    max_prompts: int | None = Field(None, ge=1)
    """Evaluate on a seeded sample of at most this many prompts."""
    min_prompts: int = Field(20, ge=1)
    """The candidate fails on fewer prompts than this."""
    min_win_rate: float = Field(0.5, ge=0, le=1)
    """The lower end of the win rate's 95% interval must be above this."""
    max_kl: float | None = Field(None, ge=0)
    """The most KL from the baseline, in nats a reply. Models with different tokenizers have none, and fail."""
    max_length_growth: float | None = Field(1.0, ge=0)
    """The most by which replies may be longer than the baseline's, as a share: 1 is twice as long."""
    min_stop_rate: float = Field(0.0, ge=0, le=1)
    """The least share of replies that stop by themselves."""
    max_stop_rate_drop: float | None = Field(0.1, ge=0, le=1)
    """The most by which that share may be below the baseline's."""
    max_loss_increase: float | None = Field(None, ge=0)
    """The most by which the loss on held-out instructions may be above the baseline's, in nats a token."""

    def kinds(self) -> tuple[str, ...]:
        return ("prompts",) if self.max_loss_increase is None else ("prompts", "instructions")
