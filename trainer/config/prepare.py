"""The settings of data preparation."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kfp_rlhf.trainer.config.base import Sources, StageSettings, Use

KINDS = ("instructions", "preferences", "prompts")
HELDOUT_FRACTION = 0.1


class PrepareSettings(StageSettings):
    """Read raw files, clean them, and split them into training and held-out data."""

    stage: ClassVar[str] = "prepare"

    instructions: Annotated[Sources, Use.SOURCES] = []
    """Conversations to imitate. A source is a file, a folder or a glob, here or on s3://, or https:// or hf://."""
    preferences: Annotated[Sources, Use.SOURCES] = []
    """Prompts, each with a chosen and a rejected reply."""
    prompts: Annotated[Sources, Use.SOURCES] = []
    """Prompts for PPO and evaluation. With none given, they come from the instructions and the preferences."""
    heldout_instructions: Annotated[Sources, Use.SOURCES] = []
    """Held-out conversations of your own. Their prompts are removed from all training."""
    heldout_preferences: Annotated[Sources, Use.SOURCES] = []
    """Held-out preferences of your own. Their prompts are removed from all training."""
    heldout_prompts: Annotated[Sources, Use.SOURCES] = []
    """Held-out prompts of your own. They are removed from all training."""
    heldout_fraction: float | None = Field(None, ge=0, lt=1)
    """The share of prompts to hold out. By default 0.1, or 0 when every kind has held-out sources of its own."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not any(getattr(self, name) for name in self.marked(Use.SOURCES)):
            raise ValueError("There is nothing to prepare. Give instructions, preferences or prompts")
        return self

    def fraction(self) -> float:
        """The held-out fraction in force. It is one for all kinds, or a prompt could be on both sides."""
        if self.heldout_fraction is not None:
            return self.heldout_fraction
        needed = any(getattr(self, kind) and not getattr(self, f"heldout_{kind}") for kind in KINDS)
        return HELDOUT_FRACTION if needed else 0.0
