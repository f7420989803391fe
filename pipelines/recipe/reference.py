"""The reference page of all settings, from the classes that define them."""

import json
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from kfp_rlhf.components.definitions import PUBLISH, REWARD_GATE
from kfp_rlhf.components.release.publish.settings import DESTINATIONS, PublishSettings
from kfp_rlhf.components.tracking import TrackingSettings
from kfp_rlhf.pipelines.recipe.sections import ClusterSettings, NotifySettings
from kfp_rlhf.trainer.config import STAGES, RewardGateSettings, Settings, TrainSettings, Use
from kfp_rlhf.trainer.config.on_policy import OnPolicySettings

_OTHERS: dict[str, Any] = {REWARD_GATE: RewardGateSettings, "cluster": ClusterSettings, "notify": NotifySettings}
_OTHERS |= {PUBLISH: PublishSettings, **{f"{PUBLISH}.{name}": kind for name, kind in DESTINATIONS.items()}}
_OTHERS |= {"tracking": TrackingSettings}
_OF_THE_RECIPE = ("name", "experiment")  # A recipe fills these in.
_INTRODUCTION = """# Settings

<!-- Written by `make generated`. Change the settings classes, not this page. -->

A setting has one name. It is a key in a [recipe](recipes.md), in a `--config` file and in a component's `settings`,
and with dashes it is a flag: `max_length` is `--max-length`. A setting marked † does not change the result, and is
left out of the [fingerprint](artifacts.md#fingerprints). So is all of `cluster`."""


def settings_page() -> str:
    sections = [_INTRODUCTION, "## Every training stage", _table(TrainSettings)]
    sections += ["## ppo and grpo", _table(OnPolicySettings, without=_shared(OnPolicySettings, TrainSettings))]
    for stage, settings in STAGES.items():
        same = _shared(settings, OnPolicySettings) or _shared(settings, TrainSettings)
        sections += [f"## {stage}", settings.description(), _table(settings, without=same)]
    for title, own in _OTHERS.items():
        sections += [f"## {title}", str(own.__doc__), _table(own, without=DESTINATIONS)]
    return "\n\n".join(sections) + "\n"


def _shared(settings: type[Settings], base: type[Settings]) -> list[str]:
    """The settings that it has just as the base does."""
    fields = base.model_fields if issubclass(settings, base) else {}
    return [name for name, field in fields.items() if _row(name, field) == _row(name, settings.model_fields[name])]


def _table(settings: type[Settings], without: Collection[str] = ()) -> str:
    rows = [_row(name, field) for name, field in settings.model_fields.items() if name not in without]
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])


def _row(name: str, field: FieldInfo) -> str:
    if field.is_required():
        default = "" if name in _OF_THE_RECIPE else "required"
    else:
        default = "" if field.default is None else f"`{json.dumps(field.default)}`"
    is_choice = get_origin(field.annotation) is Literal
    choices = f" One of {', '.join(f'`{each}`' for each in get_args(field.annotation))}." if is_choice else ""
    mark = " †" if Use.PLACEMENT in field.metadata else ""
    return f"| `{name}`{mark} | {default.replace(chr(34), '')} | {field.description}{choices} |"
