"""A learner's files in a checkpoint. They name no strategy and no rank count: any layout reads the runs that it needs.

The manifest has the checksum of each file's head, and the head has one for each block of each run. So a part of a file
can be checked without the rest.
"""

import hashlib
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from kfp_rlhf.trainer.errors import Damaged, InputError, RlhfError
from kfp_rlhf.trainer.models.tensor_file import LENGTH_BYTES, TensorHeader, bytes_of, head_of, head_size
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.world import World
from kfp_rlhf.trainer.store import Artifact, FileEntry, Location, in_parallel, scratch_folder
from kfp_rlhf.trainer.store.manifest import Checksum

# Stores some files at a place, and lists them.
Writer = Callable[[Location], dict[str, FileEntry]]

BLOCK_BYTES = 2**20
_REQUEST_BYTES = 8 * 2**20
_REPORT_SECONDS = 1.0
_DTYPE = torch.float32


def snapshot(pieces: Sequence[Piece], counters: Mapping[str, Any], rank: int) -> Writer:
    """Copies a rank's own pieces. Returns a function that writes them as safetensors, with keys `<name>@<start>`."""
    copies = {f"{p.name}@{p.start}": p.values.to("cpu", _DTYPE, copy=True) for p in pieces if p.owned}

    def write(location: Location) -> dict[str, FileEntry]:
        path = scratch_folder() / f"rank-{rank}.safetensors"
        blocks = {"size": BLOCK_BYTES, "sha256": {key: _block_hashes(bytes_of(run)) for key, run in copies.items()}}
        save_file(copies, path, metadata={"counters": json.dumps(counters), "blocks": json.dumps(blocks)})
        copies.clear()
        entry = FileEntry.of(path).model_copy(update={"head": Checksum.of_bytes(head_of(path))})
        location.upload(path.name, path)
        path.unlink(missing_ok=True)
        return {path.name: entry}

    return write


def _block_hashes(run: memoryview) -> list[str]:
    return [hashlib.sha256(run[start : start + BLOCK_BYTES]).hexdigest() for start in range(0, len(run), BLOCK_BYTES)]


def read(
    pieces: Sequence[Piece], checkpoint: Artifact, prefix: str, world: World
) -> tuple[list[Piece], dict[str, Any]]:
    """The saved values of these pieces, as copies in host memory, and the counters. All ranks return, or all raise.

    A thread reads while the ranks report to one another, so no collective lasts longer than a report's interval.
    """
    reader = _Reader(pieces, checkpoint)
    files = sorted(checkpoint.files(prefix), key=lambda name: (len(name), name))
    # Under a like layout, a rank's runs are in the files of its own place in the order.
    first = world.rank * len(files) // world.size
    with ThreadPoolExecutor(1) as thread:
        reading, running = thread.submit(reader.read, files[first:] + files[:first]), True
        try:
            while running:
                done = bool(wait([reading], _REPORT_SECONDS).done)
                if (error := reading.exception() if done else None) and not isinstance(error, RlhfError):
                    raise error
                reports = world.gather((done, error))
                running = not all(done for done, _ in reports)
                if errors := [error for _, error in reports if error]:
                    reader.stopped.set()
        finally:
            reader.stopped.set()
    if errors:
        raise next((error for error in errors if isinstance(error, Damaged)), errors[0])
    return reader.copies, next(counters for counters in world.gather(reader.counters) if counters)


class _Overlap(NamedTuple):
    """What a saved run has of a piece."""

    name: str
    key: str  # The run's.
    span: range  # Its bytes in the file.
    target: memoryview


class _Block(NamedTuple):
    file: str
    span: range
    checksum: Checksum
    overlaps: list[_Overlap]


class _Reader:
    def __init__(self, pieces: Sequence[Piece], checkpoint: Artifact) -> None:
        self.checkpoint = checkpoint
        self.copies = [piece._replace(values=torch.empty(len(piece.values), dtype=_DTYPE)) for piece in pieces]
        self.counters: dict[str, Any] = {}
        self.stopped = threading.Event()
        self._by_name: dict[str, list[Piece]] = defaultdict(list)
        self._lacking: Counter[str] = Counter()  # The bytes of each tensor that no file so far has had.
        for copy in self.copies:
            self._by_name[copy.name].append(copy)
            self._lacking[copy.name] += copy.values.nbytes

    def read(self, files: Sequence[str]) -> None:
        blocks, skipped = [], []
        for file in self._while_lacking(files):
            if head := self.checkpoint.manifest.files[file].head:
                header = TensorHeader.parse(bytes(self.checkpoint.read_blocks(file, 0, [head])))
                blocks += _blocks(file, header, self._claim(header))
            elif self._seems_needed(file):
                self._read_whole(file)
            else:
                skipped.append(file)
        for file in self._while_lacking(skipped):  # Damage to its head may have hidden the runs.
            self._read_whole(file)
        if self._lacking.total() and not self.stopped.is_set():
            name = next(name for name, size in self._lacking.items() if size)
            raise InputError(f"The checkpoint {self.checkpoint.uri} does not hold {name}. Delete it to start over.")
        in_parallel(self._read_blocks, _requests(blocks))

    def _while_lacking(self, files: Sequence[str]) -> Iterator[str]:
        return (file for file in files if self._lacking.total() and not self.stopped.is_set())

    def _claim(self, header: TensorHeader) -> list[_Overlap]:
        """What to take from a file whose head is known to be sound."""
        self.counters = json.loads(header.metadata["counters"])
        overlaps = list(self._overlaps(header))
        for overlap in overlaps:
            self._lacking[overlap.name] -= len(overlap.span)
        return overlaps

    def _overlaps(self, header: TensorHeader) -> Iterator[_Overlap]:
        for key, saved in header.spans.items():
            name, _, start = key.rpartition("@")
            for copy in self._by_name.get(name, ()):
                # Where the piece would begin in this file, if the run went on in both directions.
                origin = saved.start + (copy.start - int(start)) * _DTYPE.itemsize
                if span := _common(saved, range(origin, origin + copy.values.nbytes)):
                    yield _Overlap(name, key, span, bytes_of(copy.values)[span.start - origin : span.stop - origin])

    def _read_blocks(self, blocks: Sequence[_Block]) -> None:
        if self.stopped.is_set():
            return
        file, start = blocks[0].file, blocks[0].span.start
        content = self.checkpoint.read_blocks(file, start, [block.checksum for block in blocks])
        for block in blocks:
            for _, _, span, target in block.overlaps:
                part = _common(span, block.span)
                target[part.start - span.start : part.stop - span.start] = content[part.start - start :][: len(part)]

    def _seems_needed(self, file: str) -> bool:
        """Whether to fetch a file that has only one checksum. Its head is read unchecked, so can only rule it out."""
        location = self.checkpoint.location
        size = head_size(location.read_range(file, range(LENGTH_BYTES)) or b"")
        if size > self.checkpoint.manifest.files[file].size:
            return True
        try:
            return any(self._overlaps(TensorHeader.parse(location.read_range(file, range(size)) or b"")))
        except (ValueError, LookupError, TypeError, AttributeError):
            return True

    def _read_whole(self, file: str) -> None:
        path = self.checkpoint.fetch(file)
        try:
            with path.open("rb") as opened:
                for overlap in self._claim(TensorHeader.parse(head_of(path))):
                    opened.seek(overlap.span.start)
                    opened.readinto(overlap.target)
        except FileNotFoundError:
            raise Damaged(f"{self.checkpoint.uri}/{file} was removed while it was read.") from None


def _blocks(file: str, header: TensorHeader, overlaps: Sequence[_Overlap]) -> list[_Block]:
    """The blocks that hold the overlaps, each once, in the file's order."""
    listed = json.loads(header.metadata["blocks"])
    blocks: dict[int, _Block] = {}
    for overlap in overlaps:
        run, size = header.spans[overlap.key], listed["size"]
        for number in range((overlap.span.start - run.start) // size, (overlap.span[-1] - run.start) // size + 1):
            span = run[number * size :][:size]
            checksum = Checksum(size=len(span), sha256=listed["sha256"][overlap.key][number])
            blocks.setdefault(span.start, _Block(file, span, checksum, [])).overlaps.append(overlap)
    return [blocks[start] for start in sorted(blocks)]


def _requests(blocks: Sequence[_Block]) -> list[list[_Block]]:
    """Blocks that follow one another in a file come in one request."""
    requests: list[list[_Block]] = []
    for block in blocks:
        last = requests[-1] if requests else []
        follows = last and (last[-1].file, last[-1].span.stop) == (block.file, block.span.start)
        if follows and block.span.stop - last[0].span.start <= _REQUEST_BYTES:
            last.append(block)
        else:
            requests.append([block])
    return requests


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
