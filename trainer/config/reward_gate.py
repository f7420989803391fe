"""The settings of the step that checks a reward model."""

from pydantic import Field

from kfp_rlhf.trainer.config.base import Settings


class RewardGateSettings(Settings):
    """What a reward model must show before PPO starts. It must always beat chance by its 95% interval."""

    min_accuracy: float = Field(0.5, ge=0, le=1)
    """The least held-out accuracy."""
    min_margin_over_longer: float | None = Field(None, ge=-1, le=1)
    """The least by which the accuracy must be above that of "longer wins", such as 0.02."""
    min_pairs: int = Field(20, ge=1)
    """The fewest held-out pairs."""
