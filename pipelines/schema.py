"""A JSON Schema of recipes, from the settings classes. It is for editors: `rlhf check` has the last word."""

import json
from pathlib import Path
from typing import Any

from kfp_rlhf.components.launch import all_settings
from kfp_rlhf.pipelines.notify import NotifySettings
from kfp_rlhf.pipelines.recipe import ClusterSettings, Head
from kfp_rlhf.trainer.config import STAGES, PrepareSettings, RewardGateSettings, Settings, Use

SCHEMA = Path(__file__).parent / "recipe.schema.json"

Schema = dict[str, Any]


def recipe_schema() -> str:
    sources = {name: _fields(PrepareSettings)[name] for name in PrepareSettings.marked(Use.SOURCES)}
    sections = {
        "cluster": _section(ClusterSettings.__doc__, _fields(ClusterSettings)),
        "data": _section("A source, or a list of them, for each kind of data.", sources),
        **{stage: _section(own.__doc__, _stage_fields(stage)) for stage, own in STAGES.items()},
        "reward_gate": _section(RewardGateSettings.__doc__, _fields(RewardGateSettings)),
        "promote": _section("`false` evaluates, and puts nothing into production.", {}),
        "notify": _section(NotifySettings.__doc__, _fields(NotifySettings)),
    }
    _share_repeats(sections)
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `make generated`. Change the settings classes, not this file.",
        "title": "A kfp-rlhf recipe",
        "type": "object",
        "properties": _fields(Head) | sections,
        "additionalProperties": False,
    }
    return json.dumps(schema, indent=1) + "\n"


def _fields(settings: type[Settings]) -> dict[str, Schema]:
    properties = settings.model_json_schema()["properties"]
    return {name: {key: value for key, value in field.items() if key != "title"} for name, field in properties.items()}


def _stage_fields(stage: str) -> dict[str, Schema]:
    """A recipe gives no stage an output, and an input that it leaves blank is wired for it."""
    fields = _fields(all_settings(stage))
    del fields["output"]
    for name in STAGES[stage].artifact_inputs():
        wired = "By default it comes from the stages before."
        fields[name] = {"type": ["string", "null"], "description": f"{fields[name]['description']} {wired}"}
    return fields


def _section(description: str | None, fields: dict[str, Schema]) -> Schema:
    """A blank section takes the defaults, and `false` leaves it out."""
    kinds = ["object", "null", "boolean"]
    return {"description": description, "type": kinds, "properties": fields, "additionalProperties": False}


def _share_repeats(sections: dict[str, Schema]) -> None:
    """Most settings are the same in several sections. All but the first refer to that one."""
    first: dict[str, str] = {}
    for key, section in sections.items():
        for name, field in section["properties"].items():
            here = f"#/properties/{key}/properties/{name}"
            if (there := first.setdefault(json.dumps([name, field]), here)) != here:
                section["properties"][name] = {"$ref": there}
