"""The settings of the commands that use a model and write no artifact."""

from typing import Annotated

from pydantic import Field

from kfp_rlhf.trainer.config.base import Uri, Use
from kfp_rlhf.trainer.config.common import ModelSettings, SamplingSettings


class GenerateSettings(SamplingSettings, ModelSettings):
    """Sample a model's reply to a prompt."""

    system: str | None = None
    """A system message to put before the prompt."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the sample."""


class ScoreSettings(ModelSettings):
    """Score preferences or conversations with a reward model."""

    data: Annotated[Uri, Use.DATA]
    """A raw file, whose rows are scored in order, or a prepared artifact, whose held-out rows are."""
