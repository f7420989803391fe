"""Where a stage runs. None of it changes the result, so none of it is in a fingerprint."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field

from kfp_rlhf.trainer.config import STAGES, Settings, StageSettings
from kfp_rlhf.trainer.errors import InputError


class LaunchSettings(Settings):
    nproc: int = Field(1, ge=1)
    """Processes on a node, usually one for each GPU."""


@functools.cache
def all_settings(stage: str) -> type[Settings]:
    """What a user can set for a stage, as one flat class: its flags, and the keys of its section in a recipe."""
    own = STAGES[stage]
    return own if stage == "prepare" else type(own.__name__, (LaunchSettings, own), {"__doc__": own.__doc__})


@dataclass(frozen=True)
class Request:
    """A stage to run, and where."""

    settings: StageSettings
    launch: LaunchSettings

    @classmethod
    def parse(cls, stage: str, values: Mapping[str, Any], where: str) -> Self:
        given = all_settings(stage).parse(values, where).model_dump(exclude_unset=True)
        placement = {name: given.pop(name) for name in LaunchSettings.model_fields if name in given}
        request = cls(STAGES[stage].parse(given, where), LaunchSettings.parse(placement, where))
        if given.get("strategy") == "naive" and request.launch.nproc > 1:
            raise InputError(f"{where}: the strategy `naive` runs one process. For more, use `ddp`.")
        return request
