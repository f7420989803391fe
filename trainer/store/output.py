"""An artifact in the making: who may write to it, and its checkpoints."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_rlhf.trainer.config import KINDS, STAGES, Use
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import METRICS, Artifact
from kfp_rlhf.trainer.store.jsonfiles import to_json
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import MANIFEST, FileEntry, Manifest

# The manifest to be, without its files. It marks an unfinished output as ours, and says whose.
STARTED = "started.json"
CHECKPOINTS = "checkpoints"
# All that a stage writes, drafts included. Nothing else is ever deleted.
_OURS = re.compile(
    r"((started|manifest|metrics)\.json|(steps|samples|dropped)\.jsonl)(\.\w+\.draft)?"
    rf"|(model|tensorboard|{CHECKPOINTS}/step-\d+)/.+|({'|'.join(KINDS)})/(train|heldout)\.parquet(\.\w+\.draft)?"
)


@dataclass(frozen=True)
class Output:
    location: Location
    manifest: Manifest

    def finished(self) -> Artifact | None:
        """The artifact, if this work is done already. Refuses a place that holds anything else worth keeping."""
        if artifact := Artifact.find(self.location):
            self._require_same_work(artifact.manifest, "a finished")
            return artifact
        started = Manifest.read(self.location, STARTED)
        if started and self._checkpoint_names():
            self._require_same_work(started, "an unfinished")
        names = [name for name in self.location.names() if not name.startswith(STARTED)]
        if strangers := [name for name in names if not (started and _OURS.fullmatch(name))]:
            raise InputError(
                f"The output {self.location.uri} holds files that this stage did not write, such as {strangers[0]}. "
                "Choose an empty or a new place."
            )
        return None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Take the place, which also proves that it can be written, and clear what a dead run left half done.

        Bad input leaves nothing behind, unless there is a checkpoint to resume from.
        """
        self.location.write(STARTED, self.manifest.encode())
        self._delete_all_but(STARTED, *self._checkpoint_names())
        try:
            yield
        except InputError:
            with contextlib.suppress(InputError):
                if self._is_open() and not self._checkpoint_names():
                    self._delete_all_but(STARTED)
                    self.location.delete([STARTED])
            raise

    def show(self, name: str, content: bytes) -> None:
        """Write a file that grows while the stage runs."""
        if self._is_open():
            self.location.write(name, content)

    def publish(self, folder: Path, metrics: Mapping[str, Any], keep_checkpoint: bool = False) -> Artifact:
        if not self._is_open():
            return Artifact.open(self.location.uri)
        (folder / METRICS).write_text(to_json(metrics, indent=2) + "\n")
        artifact = Artifact.publish(self.location, self.manifest, folder)
        self.location.delete([STARTED])
        self._prune(keep=int(keep_checkpoint))
        return artifact

    def checkpoint_at(self, step: int) -> Location:
        """Where all ranks write a step's files."""
        return self.location / f"{CHECKPOINTS}/step-{step:08d}"

    def complete_checkpoint(self, location: Location, files: dict[str, FileEntry]) -> None:
        if self._is_open():
            location.write(MANIFEST, self.manifest.model_copy(update={"files": files}).encode())
            self._prune(keep=2)  # The one before stands in for a damaged one.

    def checkpoints(self) -> Iterator[Location]:
        """The complete checkpoints, newest first."""
        return (self.location / name.rstrip("/") for name in self._checkpoint_names())

    def _is_open(self) -> bool:
        """False once a twin of this run has finished the work. Raises if other work has taken the place meanwhile."""
        finished = Manifest.read(self.location, MANIFEST)
        if theirs := finished or Manifest.read(self.location, STARTED):
            self._require_same_work(theirs, "a finished" if finished else "an unfinished")
        return finished is None

    def _checkpoint_names(self) -> list[str]:
        names = (self.location / CHECKPOINTS).names()
        return [f"{CHECKPOINTS}/{name.removesuffix(MANIFEST)}" for name in reversed(names) if name.endswith(MANIFEST)]

    def _prune(self, keep: int) -> None:
        for name in self._checkpoint_names()[keep:]:
            files = [name + file for file in (self.location / name).names()]
            self.location.delete(sorted(files, key=lambda file: not file.endswith(MANIFEST)))

    def _delete_all_but(self, *prefixes: str) -> None:
        names = filter(_OURS.fullmatch, self.location.names())
        self.location.delete([name for name in names if not name.startswith(prefixes)])

    def _require_same_work(self, theirs: Manifest, state: str) -> None:
        ours = self.manifest
        if theirs.fingerprint == ours.fingerprint:
            return
        changes = [
            f"{name} was {theirs.settings.get(name)!r}"
            for name, value in ours.settings.items()
            if name not in STAGES[ours.stage].marked(*Use) and theirs.settings.get(name) != value
        ] + [
            f"{name} had other content"
            for name, entries in ours.inputs.items()
            if [entry.content for entry in entries] != [entry.content for entry in theirs.inputs.get(name, [])]
        ]
        why = f" ({'; '.join(changes)})" if changes and theirs.stage == ours.stage else ""
        raise InputError(
            f"The output {self.location.uri} holds {state} {theirs.stage} run that other settings or inputs "
            f"made{why}. Choose another output, or delete that one."
        )
