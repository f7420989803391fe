"""Finds the mistakes that a later stage would meet, before an earlier one spends hours."""

import uuid

from kfp_rlhf.components.launch import Request
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.config import Use
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.data.templates import read_template
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store.location import locate


def preflight(recipe: Recipe, root: str) -> None:
    """The root can be written, every outside input exists, and each stage will have the kind of data that it reads."""
    probe = f"probe-{uuid.uuid4().hex}"
    locate(root).write(probe, b"")
    locate(root).delete([probe])

    models = set()
    for stage in recipe.steps:
        settings = Request.parse(stage, recipe.values(stage, {}) | {"output": root}, stage).settings
        values = settings.model_dump()
        for name in settings.marked(Use.TEMPLATE):
            read_template(values[name])
        for name in settings.marked(Use.MODEL):
            if values[name] and values[name] not in (*recipe.steps, *models):
                models.add(values[name])
                ModelSource.find(values[name], name)
        for name in settings.marked(Use.DATA):
            if values[name] != "prepare":
                DataInput.find(values[name], settings.kinds(), values["heldout_fraction"])
            elif lacking := [kind for kind in settings.kinds() if kind != "prompts" and not recipe.data[kind]]:
                raise InputError(
                    f"{stage} reads {lacking[0]}, and the recipe has none. Set data.{lacking[0]}, "
                    f"or leave the stage out with `{stage}: false`."
                )
