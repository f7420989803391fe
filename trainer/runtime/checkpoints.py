"""Saving and restoring everything that has state. Writing runs beside training.

A checkpoint is the folder `checkpoints/step-N/` of a stage's output:

    LEARNER/rank-R.safetensors  Rank R's share of the trained weights and of AdamW's moments, in fp32. Frozen weights
                                are left out. `parallel/state_files.py` has the keys and the checksums.
    state.json                  Other state by name, such as PPO's KL weight.
    steps.jsonl                 The steps so far.
    manifest.json               The leader writes it last, once every rank has stored its files.
"""

import gc
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from kfp_rlhf.trainer.config import Metrics, scheme
from kfp_rlhf.trainer.errors import Damaged, RlhfError, first_line
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.parallel import World
from kfp_rlhf.trainer.parallel.state_files import Writer
from kfp_rlhf.trainer.runtime.out_of_memory import explaining_out_of_memory
from kfp_rlhf.trainer.store import STEPS, Artifact, FileEntry, Output, to_json, to_json_lines

STATE = "state.json"


class Trained(Protocol):
    """A model with its optimizer, of which each rank holds some. `Learner` says what the methods do."""

    def snapshot(self) -> Writer: ...

    def read(self, checkpoint: Artifact, prefix: str) -> Callable[[], object]: ...


class Stateful(Protocol):
    """Something whose state is a few JSON values, the same on every rank."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpoints:
    """A checkpoint holds each part's state and the steps so far. Data order and sampling need none of their own."""

    def __init__(
        self, output: Output, world: World, learners: Mapping[str, Trained], state: Mapping[str, Stateful]
    ) -> None:
        self.output, self.world, self.learners, self.state = output, world, learners, state
        self._writer, self._writers = ThreadPoolExecutor(1), world.for_another_thread()
        self._pending: Future[None] | None = None

    def save(self, steps: list[Metrics]) -> None:
        """Returns once the state is copied to host memory. Only one such copy exists at a time."""
        self.wait()
        writers = {name: learner.snapshot() for name, learner in self.learners.items()}
        state = to_json({name: part.state_dict() for name, part in self.state.items()})
        small = {STEPS: to_json_lines(steps), STATE: state.encode()}
        self._pending = self._writer.submit(self._write, len(steps), writers, small)

    @property
    def uploading(self) -> bool:
        """Whether a save would have to wait for a bucket, which may be slow or away. A disk is always waited for."""
        return bool(self._pending and not self._pending.done() and scheme(self.output.location.uri))

    def wait(self) -> None:
        """Waits until the last checkpoint is complete, and raises any error from writing it."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()

    def restore(self) -> list[Metrics]:
        """Load the newest sound checkpoint, if there is one, and return the steps that led to it.

        Nothing changes until every rank has read and checked its share of every learner.
        """
        tried: set[str] = set()
        while found := self.world.gather(self._newest(tried) if self.world.is_leader else None)[0]:
            checkpoint, states, steps = found
            try:
                restorers = [learner.read(checkpoint, f"{name}/") for name, learner in self.learners.items()]
            except Damaged as error:
                _pass_over(error)
            else:
                for restore in restorers:
                    restore()
                for name, state in states.items():
                    self.state[name].load_state_dict(state)
                log.info(f"Resuming after step {len(steps)}.")
                return steps
            gc.collect()  # The error's traceback holds what was read so far.
        return []

    def _newest(self, tried: set[str]) -> tuple[Artifact, dict[str, Any], list[Metrics]] | None:
        """The next checkpoint to try, with its small files. It lists them anew, for another run may be saving here."""
        for location in self.output.checkpoints():
            if location.uri in tried:
                continue
            tried.add(location.uri)
            try:
                checkpoint = Artifact.find(location)
                # A run with other settings may have saved just as this one took its place.
                if checkpoint and checkpoint.manifest.fingerprint == self.output.manifest.fingerprint:
                    return checkpoint, json.loads(checkpoint.read(STATE)), checkpoint.rows(STEPS)
            except Damaged as error:
                _pass_over(error)
        return None

    def _write(self, step: int, writers: Mapping[str, Writer], small: Mapping[str, bytes]) -> None:
        """Each rank stores its own files. The leader then lists them all in the manifest."""
        location = self.output.checkpoint_at(step)
        written: dict[str, FileEntry] | RlhfError
        try:
            with explaining_out_of_memory():
                written = {
                    f"{name}/{file}": entry
                    for name, write in writers.items()
                    for file, entry in write(location / name).items()
                }
        except Exception as error:  # The other ranks wait to hear from this one.
            written = error if isinstance(error, RlhfError) else RlhfError(f"Cannot save: {first_line(error)}.")
        files: dict[str, FileEntry] = {}
        for theirs in self._writers.gather(written):
            if isinstance(theirs, RlhfError):
                raise theirs
            files |= theirs
        if self.world.is_leader:
            for name, content in small.items():
                location.write(name, content)
                files[name] = FileEntry.of_bytes(content)
            self.output.complete_checkpoint(step, files)


def _pass_over(error: Damaged) -> None:
    log.info(f"Passing over a damaged checkpoint: {error.fault}.")
