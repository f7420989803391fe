"""A root holds one line of models: which recipe may use a root, and which root is meant when none is given."""

from pathlib import Path

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe_file import built_in_names
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.lineage import data_sources
from kfp_rlhf.trainer.store.location import Location, locate, scheme
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import all_runs

DEFAULT_ROOT = "artifacts"


def require_own_line(recipe: Recipe, root: Location) -> None:
    """Another recipe's model is no measure of this one's, and no model to roll back to."""
    if "promote" in recipe.steps and (owner := Registry(root).recipe()) not in (None, recipe.name):
        raise InputError(
            f"{root.uri} serves a model of the recipe {owner}, and this recipe is {recipe.name}. Give it a root of its "
            f"own. If its models should replace that one, write `name: {owner}` in it."
        )


def default_root_of(recipe: Recipe) -> str:
    """`artifacts`, unless that holds another line of models. Then it is `artifacts-NAME`, from that run on."""
    own = f"{DEFAULT_ROOT}-{recipe.name}"
    choices = [own, DEFAULT_ROOT] if _is_named_after_its_recipe(Path(own)) else [DEFAULT_ROOT]
    return _announced(next((root for root in choices if _is_line_of(recipe, locate(root))), own))


def default_root() -> str:
    """For a command that names no recipe. An example's root is taken only while the user has none of their own."""
    roots = [path.name for path in sorted(Path().glob(f"{DEFAULT_ROOT}-*")) if _is_named_after_its_recipe(path)]
    if not roots:
        return DEFAULT_ROOT
    if any(Path(DEFAULT_ROOT, part).is_dir() for part in ("runs", "registry")):
        roots.insert(0, DEFAULT_ROOT)
    roots = [root for root in roots if not _is_example(locate(root))] or roots
    if len(roots) > 1:
        raise InputError(f"Several recipes have a root here: {', '.join(roots)}. Say which with --root.")
    return _announced(roots[0])


def _is_line_of(recipe: Recipe, root: Location) -> bool:
    """A recipe keeps its name when the user's data replaces the example's, but its line starts anew."""
    registry = Registry(root)
    ours, theirs = {scheme(uri) == "builtin" for uris in recipe.data.values() for uri in uris}, _built_in(registry)
    return registry.recipe() in (None, recipe.name) and not (ours and theirs and ours.isdisjoint(theirs))


def _is_example(root: Location) -> bool:
    if built_in := _built_in(Registry(root)):
        return all(built_in)
    return bool(names := {run.recipe() for run in all_runs(root)}) and names <= set(built_in_names())


def _built_in(registry: Registry) -> set[bool]:
    """For the sources of the model in production, whether each is example data."""
    model = registry.production and Artifact.at(registry.production.artifact)
    return {scheme(uri) == "builtin" for uri in data_sources(model)} if model else set()


def _is_named_after_its_recipe(path: Path) -> bool:
    """A copy such as `artifacts-backup` is not."""
    return any(path.name == f"{DEFAULT_ROOT}-{run.recipe()}" for run in all_runs(locate(str(path))))


def _announced(root: str) -> str:
    if root != DEFAULT_ROOT:
        say(f"The root is {root}.")
    return root
