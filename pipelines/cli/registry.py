"""`rlhf promote`, `rollback`, `history`, `lineage` and `gc`."""

from typing import Annotated

from cyclopts import Parameter, validators

from kfp_rlhf.components.release import promotion
from kfp_rlhf.pipelines.cli.flags import Json
from kfp_rlhf.pipelines.cli.recipes import Root
from kfp_rlhf.pipelines.cli.results import print_json, print_result
from kfp_rlhf.pipelines.recipe.wiring import PRODUCTION
from kfp_rlhf.pipelines.report.lineage import family_tree, tree_lines
from kfp_rlhf.pipelines.run.roots import default_root
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store import Artifact, Registry, locate
from kfp_rlhf.trainer.store.garbage import find_garbage, remove


def promote(
    *,
    evaluation: Annotated[list[str], Parameter(help="The artifact of `rlhf evaluate`. Of several, the best wins.")],
    root: Root = None,
    as_json: Json = False,
) -> None:
    decision = promotion.promote(locate(root or default_root()), [Artifact.open(uri) for uri in evaluation])
    entry = decision.entry and decision.entry.model_dump(mode="json")
    result = {"outcome": "promoted" if entry else "rejected", "reasons": decision.reasons, "production": entry}
    print_result(result, str(decision), as_json)


def rollback(
    *,
    root: Root = None,
    to: Annotated[int | None, Parameter(help="A version from `rlhf history`. By default the model before.")] = None,
    as_json: Json = False,
) -> None:
    registry = Registry(locate(root or default_root()))
    earlier = list(registry.history())  # Read first, so that nothing can fail once production has changed.
    entry = registry.rollback(to)
    first = min(each.version for each in earlier if each.content == entry.content)
    text = f"The model of version {first} is in production again, as version {entry.version}: {entry.model}"
    print_result(entry.model_dump(mode="json"), text, as_json)


def history(*, root: Root = None, as_json: Json = False) -> None:
    registry = Registry(locate(root or default_root()))
    entries, withdrawn = list(registry.history()), registry.withdrawn()
    if as_json:
        print_json([entry.model_dump(mode="json") | {"withdrawn": entry.content in withdrawn} for entry in entries])
        return
    if not entries:
        log.info(f"Nothing has been promoted under {registry.root.uri}.")
    for entry in entries:
        state = "in production" if entry is entries[0] else "withdrawn" if entry.content in withdrawn else ""
        what = f"{entry.version:>3}  {entry.at:%Y-%m-%d %H:%M}Z  {entry.action:<8}  won {entry.win_rate:>6.1%}"
        print(f"{what}  {entry.model}  {state}".rstrip())


def lineage(
    model: Annotated[str, Parameter(help="An artifact, its model folder, or `production`.")],
    /,
    *,
    root: Annotated[str | None, Parameter(help="The root with its verdicts. By default the one it lies in.")] = None,
    as_json: Json = False,
) -> None:
    if model == PRODUCTION:
        root = root or default_root()
        model = Registry(locate(root)).require_production().artifact
    artifact = Artifact.at(locate(model).uri) or Artifact.open(model)
    root = root or artifact.uri.removesuffix(f"/{artifact.manifest.stage}/{artifact.manifest.fingerprint}")
    tree = family_tree(artifact, locate(root))
    print_result(tree, "\n".join(tree_lines(tree)), as_json)


def gc(
    *,
    root: Root = None,
    keep: Annotated[
        int, Parameter(help="Entries of the history whose models stay.", validator=validators.Number(gte=1))
    ] = 5,
    min_age_days: Annotated[
        float, Parameter(help="Anything written more recently stays.", validator=validators.Number(gte=0))
    ] = 7,
    delete: Annotated[bool, Parameter(negative=(), help="Delete what is listed. Without it, only list.")] = False,
    as_json: Json = False,
) -> None:
    location = locate(root or default_root())
    garbage = find_garbage(location, keep, min_age_days)
    if as_json:
        print_json({"delete": delete, "garbage": [each._asdict() for each in garbage]})
    else:
        for each in garbage:
            print(f"{each.size / 1e6:>10.1f} MB  {each.kind:<17}  {location.uri}/{each.path}", flush=True)
    for each in garbage if delete else ():
        remove(location, each)
    total = f"{len(garbage)} items, {sum(each.size for each in garbage) / 1e9:.2f} GB"
    log.info(f"Deleted {total}." if delete else f"Nothing was deleted. With --delete, this would be: {total}.")
