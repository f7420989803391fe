"""The settings of data preparation."""

from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from kfp_rlhf.trainer.config.base import Settings, Sources, StageSettings, Use
from kfp_rlhf.trainer.data.columns import Layout
from kfp_rlhf.trainer.errors import InputError

KINDS = ("instructions", "preferences", "prompts")
HELDOUT_FRACTION = 0.1
FAULTY_FRACTION = 0.25


def _entries(value: object) -> object:
    """In YAML, a mapping is the natural way to write one."""
    if isinstance(value, dict):
        lists = {name: each if isinstance(each, list) else [each] for name, each in value.items()}
        return [f"{name}={column}" for name, columns in lists.items() for column in columns]
    return [value] if isinstance(value, str) else value


def _titles(value: object) -> object:
    """A sheet is often named after a year, which YAML reads as a number."""
    return [str(each) if type(each) is int else each for each in (value if isinstance(value, list) else [value])]


_as_entries = BeforeValidator(_entries, json_schema_input_type=dict[str, object] | list[str] | str)
_as_titles = BeforeValidator(_titles, json_schema_input_type=list[str | int] | str | int)


class LayoutSettings(Settings):
    """How to read raw files whose shape is not recognised."""

    columns: Annotated[list[str], _as_entries] = []
    """Read a column under a known name, as `NAME=COLUMN`: `prompt=Frage`. `ignore=COLUMN` leaves one out."""
    sheets: Annotated[list[str], _as_titles] = []
    """The sheets to read from a workbook that has data on several."""

    @model_validator(mode="after")
    def _columns_are_known(self) -> Self:
        try:
            self.layout()
        except InputError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        return self

    def layout(self) -> Layout:
        return Layout(self.columns, self.sheets)


class PrepareSettings(LayoutSettings, StageSettings):
    """Read raw files, clean them, and split them into training and held-out data."""

    stage: ClassVar[str] = "prepare"
    version: ClassVar[int] = 2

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
    max_dropped_fraction: float | None = Field(None, ge=0, le=1)
    """Fail if a setting's sources lose a larger share of their rows. By default 0.25, counting only faulty rows."""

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
