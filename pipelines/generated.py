"""Writes the files that are made from the source and committed. Run `make generated` in a checkout."""

from collections.abc import Iterator
from pathlib import Path

from kfp import compiler

from kfp_rlhf.components.definitions import COMPONENTS
from kfp_rlhf.components.kfp_component import to_kfp
from kfp_rlhf.pipelines.backends.kfp_pipeline import compile_pipeline
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe.reference import settings_page
from kfp_rlhf.pipelines.recipe.schema import SCHEMA, recipe_schema
from kfp_rlhf.trainer.store import scratch_folder


def generated_files() -> Iterator[tuple[str, str]]:
    """Each file's path in the repository, and its text."""
    draft = scratch_folder() / "draft.yaml"
    for name, component in COMPONENTS.items():
        compiler.Compiler().compile(to_kfp(component), str(draft))
        yield f"components/yaml/{name}.yaml", draft.read_text()
    compile_pipeline(Recipe.load("quickstart"), draft)
    yield "pipelines/pipeline.yaml", draft.read_text()
    yield f"pipelines/{SCHEMA.name}", recipe_schema()
    yield "docs/settings.md", settings_page()


if __name__ == "__main__":
    for path, text in generated_files():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
