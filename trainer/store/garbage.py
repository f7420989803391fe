"""What may be removed from a root, and removing it so that a half-removed artifact is never taken for a whole one."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.lineage import ancestry
from kfp_rlhf.trainer.store.location import FileInfo, Location
from kfp_rlhf.trainer.store.manifest import MANIFEST, Manifest
from kfp_rlhf.trainer.store.output import CHECKPOINTS, STARTED
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import all_runs, last_finished

SNAPSHOTS = "snapshots"


class Garbage(NamedTuple):
    path: str  # Under the root.
    kind: str
    size: int


def find_garbage(root: Location, keep: int, min_age_days: float) -> list[Garbage]:
    """Spares the last `keep` entries of the history, the last run, what is young or running, and all they read."""
    items: dict[str, dict[str, FileInfo]] = defaultdict(dict)
    for top in (*STAGES, SNAPSHOTS):
        for name, info in (root / top).files().items():
            item, _, inner = name.partition("/")
            items[f"{top}/{item}"][inner] = info
    cutoff = time.time() - min_age_days * 86400
    young = {path for path, files in items.items() if max(file.modified for file in files.values()) > cutoff}

    runs = [(run, run.result()) for run in all_runs(root)]
    running = [run for run, result in runs if result is None]
    # An unfinished output is known to be dead only when every run that began it has ended.
    began = {record.uri for run in running for record in run.records().values()}
    dead = {record.uri for run, result in runs if result for record in run.records().values()} - began
    unfinished = {path for path, files in items.items() if STARTED in files and MANIFEST not in files}
    alive = young | {path for path in unfinished if f"{root.uri}/{path}" not in dead}

    wanted = {*_promoted(root, keep), *filter(None, began), *(f"{root.uri}/{path}" for path in alive)}
    wanted |= {uri for run in running if (plan := run.plan()) for uri in plan.reads}
    wanted |= {stage.uri for result in filter(None, [last_finished(root)]) for stage in result.stages.values()}
    manifests = [started for path in alive & unfinished if (started := Manifest.read(root / path, STARTED))]
    wanted |= {entry.uri for manifest in manifests for entries in manifest.inputs.values() for entry in entries}
    seen: set[str] = set()
    for artifact in filter(None, (Artifact.at(uri) for uri in wanted if uri.startswith(root.uri))):
        manifests += [each.manifest for each in ancestry(artifact, seen)]

    contents = {entry.content for manifest in manifests for entries in manifest.inputs.values() for entry in entries}
    contents |= {content for run in running for content in _snapshot_contents(run.location)}
    kept = alive | {uri.removeprefix(f"{root.uri}/") for uri in wanted | seen}
    kept |= {f"{SNAPSHOTS}/{content.removeprefix('sha256:')}" for content in contents}
    return [
        each for path, files in sorted(items.items()) for each in _garbage(path, files, path in kept, path in alive)
    ]


def remove(root: Location, garbage: Garbage) -> None:
    if garbage.kind == "snapshot":
        root.delete([garbage.path])
        return
    location = root / garbage.path
    if manifest := location.read(MANIFEST):
        location.write(STARTED, manifest)  # If this dies halfway, what is left is an unfinished output.
    order = sorted(location.names(), key=lambda name: (name == STARTED, not name.endswith(MANIFEST)))
    location.delete(order)


def _garbage(path: str, files: dict[str, FileInfo], kept: bool, alive: bool) -> Iterator[Garbage]:
    size = sum(file.size for file in files.values())
    checkpoints = sum(file.size for name, file in files.items() if name.startswith(f"{CHECKPOINTS}/"))
    if path.startswith(f"{SNAPSHOTS}/"):
        yield from [] if kept else [Garbage(path, "snapshot", size)]
    elif not kept and files.keys() & {MANIFEST, STARTED}:  # A folder with neither is not ours.
        yield Garbage(path, "artifact" if MANIFEST in files else "unfinished output", size)
    elif MANIFEST in files and checkpoints and not alive:
        yield Garbage(f"{path}/{CHECKPOINTS}", "checkpoints", checkpoints)


def _promoted(root: Location, keep: int) -> Iterator[str]:
    for entry in islice(Registry(root).history(), keep):
        yield from (entry.artifact, entry.evaluation)


def _snapshot_contents(run: Location) -> Iterator[str]:
    for name in run.names():
        if name.endswith(".snapshot"):
            yield from (entry["content"] for entry in json.loads(run.read(name) or b"[]"))
