"""Keeps the secrets of `rlhf run` off its steps' command lines, which every user of the machine can list."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kfp_rlhf.pipelines.notify import WEBHOOK_VARIABLE
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.config import PrepareSettings, Use
from kfp_rlhf.trainer.data.sources import MOVED_SOURCE
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.location import scheme


@contextlib.contextmanager
def secrets_in_environment(recipe: Recipe) -> Iterator[Recipe]:
    """Gives the recipe with its webhook and its sources' credentials moved to variables, which the steps inherit."""
    variables = {}
    if recipe.notify.get("webhook") and not os.environ.get(WEBHOOK_VARIABLE):
        variables[WEBHOOK_VARIABLE] = recipe.notify["webhook"]

    def moved(source: Any) -> Any:
        if isinstance(source, list):
            return list(map(moved, source))
        if scheme(source) not in ("http", "https") or public(source) == source:
            return source
        variables[name := f"{MOVED_SOURCE}{len(variables)}"] = source
        return f"env://{name}"

    def with_moved(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
        return {name: moved(value) if name in names else value for name, value in values.items()}

    # A job inherits no variable. It reads prepare's sources from the run's snapshot, but its own `data` by itself.
    steps = {
        name: replace(step, inputs=with_moved(step.inputs, ["data"]))
        if "data" in step.inputs and recipe.section(step.kind).get("launcher") == "local"
        else step
        for name, step in recipe.steps.items()
    }
    sources = PrepareSettings.marked(Use.SOURCES)
    settings = {kind: with_moved(own, sources) for kind, own in recipe.settings.items()}
    recipe = replace(recipe, data=with_moved(recipe.data, sources), steps=steps, settings=settings, notify={})
    recipe.require_no_credentials(reader="a job or a step's command line")
    os.environ.update(variables)
    try:
        yield recipe
    finally:
        for name in variables:
            del os.environ[name]
