"""The settings of the step that checks a reward model."""

from typing import Annotated, Literal

from pydantic import Field

from kfp_rlhf.trainer.config.base import Settings


class RewardGateSettings(Settings):
    """What a reward model must show before PPO starts. It must always beat chance by its 95% interval."""

    min_accuracy: float = Field(0.5, ge=0, le=1)
    """The least held-out accuracy."""
    min_margin_over_longer: Annotated[float, Field(ge=-1, le=1)] | Literal["auto"] | None = "auto"
    """The least by which the accuracy must be above that of "longer wins". `auto` is more than chance explains."""
    min_pairs: int = Field(20, ge=1)
    """The fewest held-out pairs."""
