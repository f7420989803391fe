"""As `tests.ranks`, for checkpoints and whole weights. It notes what each rank reads, and what it raises.

A case has a stage, its settings, and what `before` and `watched` take.
"""

import contextlib
import json
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.parallel import Learner, World, state_files
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import execute
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.folder import Folder
from tests import expert_ranks, ranks
from tests.meddling import meddling
from tests.stages import settings_of

BLOCK_BYTES = 64  # So that a tiny model's runs have several blocks.


def before(output, copy_of=None, whole_file_checksums=False, flipped=(), renamed=()):
    """Start from another case's checkpoints. A `flipped` file gets a wrong bit, and a `renamed` one wrong keys."""
    if copy_of:
        shutil.copytree(output.parent / copy_of, output)
    for path in output.glob("checkpoints/*/manifest.json") if whole_file_checksums else ():
        manifest = json.loads(path.read_text())
        manifest["files"] = {name: {"size": f["size"], "sha256": f["sha256"]} for name, f in manifest["files"].items()}
        path.write_text(json.dumps(manifest))
    for path in (output / "checkpoints" / name for name in flipped):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    for path in (output / "checkpoints" / name for name in renamed):
        path.write_bytes(path.read_bytes().replace(b'"model.', b'"other.'))


@contextlib.contextmanager
def watched(output, rank, stop_before=None, slow_rank=None, poisoned_rank=None, peek=False):
    """`slow_rank` gets no bytes until it has been through three collectives. `peek` takes the weights each step."""
    seen, collectives = {"reads": [], "error": None}, threading.Semaphore(0)
    step, held_up = Learner.step, []

    def read_range(folder, name, span):
        seen["reads"].append((name, span.start, len(span)))
        if rank == slow_rank and not held_up:
            held_up.append(name)
            while collectives.acquire(blocking=False):
                pass
            seen["kept_in_touch"] = all(collectives.acquire(timeout=30) for _ in range(3))

    def fetch(artifact, prefix=""):
        if "checkpoints" in artifact.uri:
            seen["reads"] += [(name, 0, entry.size) for name, entry in artifact.files(prefix).items()]

    def step_and_peek(learner, lr):
        norm = step(learner, lr)
        weights = {name: values.clone() for name, values in learner.whole_weights()} if peek else {}
        seen["tensors"] = len(weights)
        if weights:
            torch.save(weights, f"{output}.pt")
        return norm

    def poison(learner, write):
        if rank == poisoned_rank:
            learner._weights()[0].values[0] = torch.inf

    with (
        expert_ranks.before(Folder, "read_range", read_range),
        expert_ranks.before(Artifact, "fetch", fetch),
        expert_ranks.before(World, "gather", lambda *_: collectives.release()),
        expert_ranks.before(Learner, "export", poison),
        mock.patch.object(Learner, "step", step_and_peek),
        meddling(stop_before) as seen["steps"],
    ):
        try:
            yield seen
        except RlhfError as error:
            seen["error"] = str(error)


def main(path):
    world, seen = World.join(), {}
    ranks.share_one_group_for_checkpoints()
    state_files.BLOCK_BYTES, state_files._REPORT_SECONDS = BLOCK_BYTES, 0.05
    for name, (stage, values, start, watch) in json.loads(path.read_text()).items():
        output = path.parent / name
        if world.is_leader:
            before(output, **start)
        world.any(True)
        with watched(output, world.rank, **watch) as seen[name]:
            execute(Job.plan(settings_of(stage, output=output, **values)))
        world.any(True)
    (path.parent / f"rank-{world.rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
