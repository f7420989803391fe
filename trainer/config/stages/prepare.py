"""Clean raw files, and split them into training and held-out data."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from kfp_rlhf.trainer.config.base import ArtifactType, Settings, Sources, Use
from kfp_rlhf.trainer.config.columns import ReadOptions
from kfp_rlhf.trainer.config.declaration import Metrics, Phase, StageSettings
from kfp_rlhf.trainer.config.kinds import HELDOUT, HELDOUT_FRACTION, KINDS
from kfp_rlhf.trainer.errors import InputError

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


class ReadSettings(Settings):
    """How to read raw files whose shape is not recognised."""

    columns: Annotated[list[str], _as_entries] = []
    """Read a column under a known name, as `NAME=COLUMN`: `prompt=Frage`. `ignore=COLUMN` leaves one out."""
    sheets: Annotated[list[str], _as_titles] = []
    """The sheets to read from a workbook that has data on several."""

    @model_validator(mode="after")
    def _columns_are_known(self) -> Self:
        try:
            self.options()
        except InputError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        return self

    def options(self) -> ReadOptions:
        return ReadOptions(self.columns, self.sheets)


def _sources(description: str) -> Any:
    return Annotated[Sources, Use.SOURCES], Field(default=[], description=description)


_SOURCES = {name: _sources(kind.description) for name, kind in KINDS.items()} | {
    HELDOUT + name: _sources(f"Held-out {kind.rows} of your own. Their prompts are removed from all training.")
    for name, kind in KINDS.items()
}
if TYPE_CHECKING:

    class _SourceSettings(Settings): ...

else:
    _SourceSettings = create_model("_SourceSettings", __base__=Settings, **_SOURCES)


class PrepareSettings(_SourceSettings, ReadSettings, StageSettings):
    stage = "prepare"
    function = "kfp_rlhf.trainer.stages.prepare:prepare"
    phase = Phase.DATA
    makes = ArtifactType.DATA
    version = 3

    heldout_fraction: float | None = Field(None, ge=0, lt=1)
    """The share of prompts to hold out. By default 0.1, or 0 when every kind has held-out sources of its own."""
    max_dropped_fraction: float | None = Field(None, ge=0, le=1)
    """Fail if a setting's sources lose a larger share of their rows. By default 0.25, counting only faulty rows."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not any(getattr(self, name) for name in self.marked(Use.SOURCES)):
            raise ValueError(f"There is nothing to prepare. Give one of {', '.join(KINDS)}")
        return self

    def fraction(self) -> float:
        """The held-out fraction in force. It is one for all kinds, or a prompt could be on both sides."""
        if self.heldout_fraction is not None:
            return self.heldout_fraction
        needed = any(getattr(self, kind) and not getattr(self, HELDOUT + kind) for kind in KINDS)
        return HELDOUT_FRACTION if needed else 0.0

    @classmethod
    def headline(cls, metrics: Metrics) -> str:
        kinds = {kind: metrics[kind] for kind in KINDS if kind in metrics}
        # A prompt that two other kinds share is dropped as a duplicate, but no row of the user's is lost with it.
        dropped = sum(sum(counts["dropped"].values()) for counts in kinds.values() if not counts.get("derived"))
        kept = ", ".join(f"{counts['train']}+{counts['heldout']} {kind}" for kind, counts in kinds.items())
        return f"{kept} (train+held-out); {dropped} dropped"
