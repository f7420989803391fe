"""Finds what `rlhf gc` may remove from a root, and removes it so that no half-removed artifact looks whole."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.errors import Damaged, InputError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store.artifact import METRICS, Artifact
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.held import Held
from kfp_rlhf.trainer.store.location import FileInfo, Location
from kfp_rlhf.trainer.store.manifest import MANIFEST, Manifest
from kfp_rlhf.trainer.store.moves import relocated
from kfp_rlhf.trainer.store.output import CHECKPOINTS, is_ours, remove_checkpoints
from kfp_rlhf.trainer.store.publishing import CHOSEN, STARTED, decided
from kfp_rlhf.trainer.store.registry import SERVED_ELSEWHERE, Registry
from kfp_rlhf.trainer.store.runs import SNAPSHOT_SUFFIX, SNAPSHOTS, Run, all_runs, last_finished

Files = dict[str, FileInfo]

# A run that was killed before its last step never gets a result. One that waits in a queue writes nothing either.
_SILENT_DAYS = 14


class Garbage(NamedTuple):
    path: str  # Under the root.
    kind: str
    size: int


def find_garbage(root: Location, keep: int, min_age_days: float) -> list[Garbage]:
    """Spares the last `keep` entries of the history, the last run, what is held, young or running, and their inputs."""
    items: dict[str, Files] = defaultdict(dict)
    for top in (*STAGES, SNAPSHOTS):
        for name, info in (root / top).files().items():
            item, _, inner = name.partition("/")
            items[f"{top}/{item}"][inner] = info
    runs = all_runs(root)
    silence = time.time() - max(min_age_days, _SILENT_DAYS) * 86400
    running = [run for run in runs if not run.has_ended() and _last_write(run, items) > silence]

    cutoff = time.time() - min_age_days * 86400
    young = {path for path, files in items.items() if max(file.modified for file in files.values()) > cutoff}
    # An unfinished output is known to be dead only when every run that began it has ended.
    dead = set(map(_path, _outputs(runs))) - set(map(_path, _outputs(running)))
    alive = young | {path for path, files in items.items() if STARTED in files and MANIFEST not in files} - dead

    wanted = [*alive, *_outputs(running), *(uri for run in running if (plan := run.plan()) for uri in plan.reads)]
    wanted += _needed_by_registry(root, keep)
    wanted += [f"{root.uri}/{name}" for name in (root / SERVED_ELSEWHERE).names()]
    wanted += [stage.uri for last in filter(None, [last_finished(root)]) for stage in last.stages.values()]
    kept = _with_ancestors(root, wanted) | {path for run in running for path in _snapshots_of(run)}
    copies = _listed_snapshots(runs)
    found = {path: _garbage(path, files, path in kept, path in alive) for path, files in sorted(items.items())}
    return [each for path, each in found.items() if each and (path in copies or _is_output(root, path, items[path]))]


def remove(root: Location, garbage: Garbage) -> None:
    if garbage.kind == "snapshot":
        root.delete([garbage.path])
    elif garbage.kind == "checkpoints":
        remove_checkpoints(root / garbage.path.removesuffix(f"/{CHECKPOINTS}"))
    else:
        _remove_output(root / garbage.path)


def _remove_output(location: Location) -> None:
    """Delete what a stage wrote here, on a full store too. If this dies halfway, an unfinished output is left."""
    if not (manifest := decided(location) or Manifest.read(location, STARTED)):
        return
    if isinstance(location, Folder):
        location.rename(CHOSEN, STARTED)
        location.rename(MANIFEST, STARTED)
    else:
        with contextlib.suppress(InputError):  # A bucket that is full takes no mark, and has no renaming.
            location.write(STARTED, manifest.encode())
        location.delete([MANIFEST, CHOSEN])
    remove_checkpoints(location)
    location.delete([*(name for name in location.names() if name != STARTED and is_ours(name, manifest)), STARTED])


def _needed_by_registry(root: Location, keep: int) -> list[str]:
    registry = Registry(root)
    if registry.fault:
        raise Damaged(f"{registry.fault} Nothing is deleted until `rlhf repair` has written that file again.")
    base, held = registry.base(), Held.waiting(registry)
    kept = [uri for entry in islice(registry.history(), keep) for uri in (entry.artifact, entry.evaluation) if uri]
    return [*kept, *([base.uri] if base else []), *(held.evaluations if held else [])]


def _listed_snapshots(runs: Iterable[Run]) -> set[str]:
    """The snapshots' copies that a run lists. Any other file there is someone else's."""
    copies: set[str] = set()
    for run in runs:
        with contextlib.suppress(Damaged):
            copies.update(_snapshots_of(run))
    return copies


def _is_output(root: Location, path: str, files: Files) -> bool:
    """Whether a stage wrote all of this folder, and chose its name. One that a user named with --output is theirs."""
    try:
        manifest = decided(root / path) or Manifest.read(root / path, STARTED)
    except Damaged:
        return False
    if manifest is None or path != f"{manifest.stage}/{manifest.fingerprint}":
        return False
    if foreign := [name for name in files if not is_ours(name, manifest)]:
        log.info(f"{root.uri}/{path} stays, because it holds files that no stage wrote, such as {foreign[0]}.")
    return not foreign


def _path(uri: str) -> str:
    """The `<stage>/<fingerprint>` of an address. The rest is ignored, as links, mounts and copies rename a root."""
    return "/".join(uri.removesuffix("/model").split("/")[-2:])


def _snapshot_path(content: str) -> str:
    return f"{SNAPSHOTS}/{content.removeprefix('sha256:').partition(' ')[0]}"


def _with_ancestors(root: Location, uris: Iterable[str]) -> set[str]:
    kept: set[str] = set()
    waiting = list(uris)
    while waiting:
        uri = waiting.pop()
        if (path := _path(uri)) in kept:
            continue
        kept.add(path)
        for manifest in _manifests(root, uri):
            for setting, entries in manifest.inputs.items():
                kept |= {_snapshot_path(entry.content) for entry in entries}
                waiting += [entry.uri for entry in entries if setting in STAGES[manifest.stage].inputs()]
    return kept


def _manifests(root: Location, uri: str) -> list[Manifest]:
    """The manifests of an output in this root, finished or not, or else of one elsewhere that may descend from ours."""
    is_in_root = _path(uri).partition("/")[0] in STAGES
    found = [each for name in (MANIFEST, STARTED) if is_in_root and (each := Manifest.read(root / _path(uri), name))]
    if is_in_root and not found and METRICS in (root / _path(uri)).names():
        raise Damaged(
            f"{root.uri}/{_path(uri)} is needed but has no {MANIFEST}, so what it was made from is not known."
        )
    here = [relocated(manifest, root / _path(uri)) for manifest in found]
    return here or [outside.manifest for outside in filter(None, [Artifact.at(uri)])]


def _outputs(runs: Iterable[Run]) -> list[str]:
    return [record.uri for run in runs for record in run.records().values() if record.uri]


def _last_write(run: Run, items: dict[str, Files]) -> float:
    """When a run last wrote to its records or to an output that it began. Other runs write to those that it reused."""
    begun = [record.uri for record in run.records().values() if record.uri and not record.done]
    folders = [run.location.files(), *(items.get(_path(uri), {}) for uri in begun)]
    return max((file.modified for files in folders for file in files.values()), default=0)


def _snapshots_of(run: Run) -> Iterator[str]:
    for name in run.location.names():
        if name.endswith(SNAPSHOT_SUFFIX):
            try:
                yield from (_snapshot_path(entry["content"]) for entry in json.loads(run.location.read(name) or b""))
            except (ValueError, LookupError, TypeError):
                raise Damaged(
                    f"{run.location.uri}/{name} is damaged, so what the run reads is not known. "
                    "If that run has ended, delete the file."
                ) from None


def _garbage(path: str, files: Files, kept: bool, alive: bool) -> Garbage | None:
    size = sum(file.size for file in files.values())
    checkpoints = sum(file.size for name, file in files.items() if name.startswith(f"{CHECKPOINTS}/"))
    if not kept and path.startswith(f"{SNAPSHOTS}/"):
        return Garbage(path, "snapshot", size)
    if not kept and files.keys() & {MANIFEST, STARTED}:
        return Garbage(path, "artifact" if MANIFEST in files else "unfinished output", size)
    if MANIFEST in files and checkpoints and not alive:
        return Garbage(f"{path}/{CHECKPOINTS}", "checkpoints", checkpoints)
    return None
