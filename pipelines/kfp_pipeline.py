"""A recipe as a Kubeflow pipeline. The recipe's values are the defaults of the pipeline's parameters."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from kfp_rlhf.components.stages import COMPONENTS
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe_file import BASE


def compile_pipeline(recipe: Recipe, path: Path, root: str | None = None) -> None:
    def graph(*values: Any) -> None:
        given = dict(zip(parameters, values, strict=True))
        outputs = {BASE: given.get("model")}
        for stage, step in recipe.steps.items():
            inputs = {name: outputs.get(value, value) for name, value in step.inputs.items()}
            sources = {kind: given[kind] for kind in recipe.data if stage == "prepare"}
            task = COMPONENTS[stage](root=given["root"], settings=given[f"{stage}_settings"], **inputs, **sources)
            # KFP's cache cannot see new bytes behind an old URI. Fingerprints can, and a stage reuses its own output.
            task.set_caching_options(False)
            outputs[stage] = task.outputs["Output"]

    parameters = _parameters(recipe, root)
    graph.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    description = f"kfp-rlhf: {', '.join(recipe.steps)}"
    compiler.Compiler().compile(dsl.pipeline(graph, name=recipe.name, description=description), str(path))


def settings_json(settings: dict[str, Any]) -> str:
    """JSON whose strings hold nothing that KFP, Argo or Kubernetes would take for a placeholder."""

    def defuse(string: re.Match[str]) -> str:
        return re.sub(r"[${\[]", lambda character: f"\\u{ord(character[0]):04x}", string[0])

    return re.sub(r'"(?:[^"\\]|\\.)*"', defuse, json.dumps(settings))


def _parameters(recipe: Recipe, root: str | None) -> dict[str, inspect.Parameter]:
    defaults: dict[str, Any] = {"root": root or inspect.Parameter.empty}
    defaults |= {"model": recipe.model} if recipe.model else {}
    defaults |= recipe.data
    defaults |= {f"{stage}_settings": settings_json(step.settings) for stage, step in recipe.steps.items()}
    return {
        name: inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=default,
            annotation=list[str] if isinstance(default, list) else str,
        )
        for name, default in defaults.items()
    }
