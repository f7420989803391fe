"""`rlhf run` and `rlhf compile`. The KFP SDK is imported only once it is needed."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from kfp_rlhf.pipelines.cli.flags import Json
from kfp_rlhf.pipelines.cli.results import print_json, print_results
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe_file import built_in_names
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.scratch import scratch_folder

RecipeName = Annotated[str, Parameter(help=f"A YAML file, or one of: {', '.join(built_in_names())}.")]
Overrides = Annotated[
    list[str] | None, Parameter(name="--set", help="KEY=VALUE, such as sft.lr=1e-5 or moe=false. May be repeated.")
]
_ROOT = "Where the stages keep their outputs: a folder, or an s3:// prefix."


def run(
    recipe: RecipeName,
    /,
    *,
    root: Annotated[str, Parameter(help=_ROOT)] = "runs",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run a recipe's pipeline on this machine. Stages whose settings and inputs are unchanged are reused."""
    loaded = Recipe.load(recipe, overrides or ())
    from kfp_rlhf.pipelines.local import run_locally

    finished = run_locally(loaded, root)
    artifacts = {stage: Artifact.open(result.uri) for stage, result in finished.stages.items()}
    model = artifacts.get(loaded.result() or "reward")
    if as_json:
        stages = {
            name: result._asdict() | {"metrics": artifacts[name].metrics} for name, result in finished.stages.items()
        }
        outcome = "failed" if finished.failure else "finished"
        print_json({"outcome": outcome, "model": model and f"{model.uri}/model", "stages": stages})
    elif not finished.failure:
        print_results([(artifacts[stage], result.reused) for stage, result in finished.stages.items()])
        print(f"Model: {model.uri}/model" if model else f"Output: {list(artifacts.values())[-1].uri}")
    if finished.failure:
        raise finished.failure


def compile_(
    recipe: RecipeName,
    /,
    *,
    output: Annotated[Path, Parameter(help="The YAML file to write.")],
    root: Annotated[str | None, Parameter(help=f"{_ROOT} Without it, each run must give one.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write a recipe's pipeline as YAML for Kubeflow Pipelines."""
    loaded = Recipe.load(recipe, overrides or ())
    from kfp_rlhf.pipelines.kfp_pipeline import compile_pipeline

    draft = scratch_folder() / "pipeline.yaml"
    compile_pipeline(loaded, draft, root and locate(root).uri)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(draft.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None
    print(output)
