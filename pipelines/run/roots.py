"""A root holds one line of models: which recipe may use a root, and which root is meant when none is given."""

import itertools
import os
import re
from pathlib import Path

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe.file import built_in_names
from kfp_rlhf.trainer.config import scheme
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store import Artifact, HistoryEntry, Location, Registry, locate
from kfp_rlhf.trainer.store.lineage import data_sources
from kfp_rlhf.trainer.store.runs import all_runs

DEFAULT_ROOT = "artifacts"
_FILE = "recipe-file.txt"


def require_own_line(recipe: Recipe, root: Location) -> None:
    """Another recipe's model is no measure of this one's, and no model to roll back to."""
    if recipe.promotes and (owner := Registry(root).recipe()) not in (None, recipe.name):
        raise InputError(
            f"{root.uri} serves a model of the recipe {owner}, and this recipe is {recipe.name}. Give it a root of its "
            f"own. If its models should replace that one, write `name: {owner}` in it."
        )


def default_root_of(recipe: Recipe, file: Path | None = None) -> str:
    """`artifacts`, unless that holds another line of models. Then it is `artifacts-NAME`, from that run on."""
    own = f"{DEFAULT_ROOT}-{recipe.name}"
    used = [root for root in _named_roots() if root.partition(".")[0] == own]
    unused = (root for n in itertools.count(1) if not Path(root := own + f".{n}" * (n > 1)).exists())
    choices = itertools.chain(used, [DEFAULT_ROOT], unused)
    return _announced(next(root for root in choices if _is_line_of(recipe, file, locate(root))))


def note_file(root: str, file: Path) -> None:
    """Two folders may each hold a `recipe.yaml`, and those two recipes have one name."""
    (locate(root) / "runs").write(_FILE, os.fsencode(os.path.relpath(file)))


def default_root() -> str:
    """For a command that names no recipe. An example's root is taken only while the user has none of their own."""
    if not (roots := _named_roots()):
        return DEFAULT_ROOT
    if any(Path(DEFAULT_ROOT, part).is_dir() for part in ("runs", "registry")):
        roots.insert(0, DEFAULT_ROOT)
    ranks = {root: _as_example(locate(root)) for root in roots}
    roots = [root for root in roots if ranks[root] == min(ranks.values())]
    if len(roots) > 1:
        raise InputError(f"Several recipes have a root here: {', '.join(roots)}. Say which with --root.")
    return _announced(roots[0])


def _is_line_of(recipe: Recipe, file: Path | None, root: Location) -> bool:
    registry = Registry(root)
    if owner := registry.recipe():
        if owner != recipe.name:
            return False
    elif (names := _recipes_in(root)) and recipe.name not in names:  # Its recipe may not have promoted yet.
        return False
    earlier = Path(os.fsdecode((root / "runs").read(_FILE) or b""))
    if file and earlier.is_file() and earlier.stem == file.stem == recipe.name and not earlier.samefile(file):
        return False
    # A recipe keeps its name when the user's data replaces the example's, but its line starts anew.
    built_in = [scheme(uri) == "builtin" for uris in recipe.data.values() for uri in uris]
    trained = _last_trained(registry)
    if not (built_in and trained and (model := Artifact.at(trained.artifact))):
        return True
    if all(built_in):
        return any(scheme(uri) == "builtin" for uri in data_sources(model))
    return not registry.is_example(trained)


def _last_trained(registry: Registry) -> HistoryEntry | None:
    """The entry in production, or after a rollback to the base model the one before."""
    return next((entry for entry in registry.history() if entry.evaluation), None)


def _as_example(root: Location) -> tuple[bool, bool]:
    """Whether its model was made from built-in data, and whether its recipe is built in."""
    registry, names = Registry(root), _recipes_in(root)
    built_in = bool(names) and names <= set(built_in_names())
    return registry.is_example(trained) if (trained := _last_trained(registry)) else built_in, built_in


def _recipes_in(root: Location) -> set[str]:
    return set(filter(None, (run.recipe() for run in all_runs(root))))


def _named_roots() -> list[str]:
    """Those that are named after their recipe. A copy such as `artifacts-backup` is not."""
    found = sorted(path.name for path in Path().glob(f"{DEFAULT_ROOT}-*"))
    return [root for root in found if re.sub(r"^\w+-|\.\d+$", "", root) in _recipes_in(locate(root))]


def _announced(root: str) -> str:
    if root != DEFAULT_ROOT:
        log.info(f"The root is {root}.")
    return root
