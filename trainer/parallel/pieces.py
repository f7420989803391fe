"""Tensors in pieces. A checkpoint names no strategy and no rank count: any layout reads the runs that it needs."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.parallel.world import World
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import FileEntry
from kfp_rlhf.trainer.store.scratch import scratch_folder

# Stores some files at a place, and lists them.
Writer = Callable[[Location], dict[str, FileEntry]]


class Piece(NamedTuple):
    """A run of a flattened tensor's values."""

    name: str
    start: int
    values: Tensor  # [n], a view of what the engine holds, so that writing to it restores it
    owned: bool = True  # Of the ranks that hold the same run, one owns it.


def snapshot(pieces: Sequence[Piece], counters: Mapping[str, Any], rank: int) -> Writer:
    """One safetensors file a rank, with a key `<name>@<start>` for each piece that it owns."""
    copies = {f"{piece.name}@{piece.start}": piece.values.to("cpu", copy=True) for piece in pieces if piece.owned}

    def write(location: Location) -> dict[str, FileEntry]:
        path = scratch_folder() / f"rank-{rank}.safetensors"
        save_file(copies, path, metadata={"counters": json.dumps(counters)})
        copies.clear()
        entry = FileEntry.of(path)
        location.upload(path.name, path)
        path.unlink(missing_ok=True)
        return {path.name: entry}

    return write


def fill(pieces: Sequence[Piece], checkpoint: Artifact, prefix: str) -> dict[str, Any]:
    """Copy the saved values into the pieces. Returns the counters that were saved with them."""
    folder = checkpoint.fetch(prefix)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(folder / Path(name).name, "pt")) for name in checkpoint.files(prefix)]
        saved = defaultdict(list)
        for file in files:
            for key in file.offset_keys():
                name, _, start = key.rpartition("@")
                saved[name].append((int(start), file.get_slice(key)))
        for piece in pieces:
            filled = 0
            for start, run in saved[piece.name]:
                first, end = max(start, piece.start), min(start + run.get_shape()[0], piece.start + len(piece.values))
                if first < end:
                    piece.values[first - piece.start : end - piece.start].copy_(run[first - start : end - start])
                    filled += end - first
            if filled != len(piece.values):
                raise InputError(
                    f"The checkpoint {checkpoint.uri} does not hold {piece.name}. Delete it to start over."
                )
        return dict(json.loads(files[0].metadata()["counters"]))


def assembled(pieces: Sequence[Piece], names: Sequence[str], world: World) -> Iterator[tuple[str, Tensor]]:
    """On the leader, each named tensor that is in pieces, whole and flat, in fp32 on the host. All ranks take part."""
    owned = defaultdict(list)
    for piece in pieces:
        if piece.owned:
            owned[piece.name].append(piece)
    for name in names:
        runs = world.to_leader([(piece.start, piece.values.to("cpu", copy=True)) for piece in owned[name]])
        if by_start := {start: values for part in runs for start, values in part if len(values)}:
            yield name, torch.cat([by_start[start] for start in sorted(by_start)]).float()
