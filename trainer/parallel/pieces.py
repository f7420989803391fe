"""Tensors in pieces. A checkpoint names no strategy and no rank count: any layout reads the runs that it needs."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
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

    @property
    def span(self) -> range:
        return range(self.start, self.start + len(self.values))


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


class Gatherer:
    """Brings tensors that are in pieces to the leader. All ranks make one, and then take the same names in turn."""

    def __init__(self, pieces: Sequence[Piece], world: World, device: torch.device) -> None:
        self.world, self.device = world, device
        self.held: dict[str, dict[range, Tensor]] = defaultdict(dict)
        for piece in pieces:
            if len(piece.values) and (piece.owned or world.is_leader):
                self.held[piece.name][piece.span] = piece.values
        # The leader comes first, so nothing that it holds is sent to it.
        self.senders: dict[str, dict[range, int]] = defaultdict(dict)
        for rank, theirs in enumerate(world.gather({name: list(runs) for name, runs in self.held.items()})):
            for name, spans in theirs.items():
                for span in spans:
                    self.senders[name].setdefault(span, rank)
        self.names = set(self.senders)

    def send(self, name: str) -> None:
        for span, rank in self.senders[name].items():
            if rank == self.world.rank:
                dist.send(self.held[name][span].to(self.device, torch.float32), group=self.world.channel, group_dst=0)

    def receive(self, name: str, shape: torch.Size) -> Tensor:
        """In fp32. Where the leader holds all of it, this may be a view."""
        if (own := self.held[name].get(range(shape.numel()))) is not None and len(self.senders[name]) == 1:
            return own.to(self.device, torch.float32).view(shape)
        if sum(map(len, self.senders[name])) != shape.numel():
            raise RuntimeError(f"The ranks' pieces of {name} do not add up to it.")
        whole = torch.empty(shape.numel(), dtype=torch.float32, device=self.device)
        for span, rank in self.senders[name].items():
            if rank == self.world.rank:
                whole[span.start : span.stop].copy_(self.held[name][span])
            else:
                dist.recv(whole[span.start : span.stop], group=self.world.channel, group_src=rank)
        return whole.view(shape)
