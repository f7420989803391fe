"""The place where a stage writes its artifact: who may write there, and the checkpoints."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from kfp_rlhf.trainer.config import KINDS, STAGES, Use
from kfp_rlhf.trainer.errors import InputError, RlhfError, Stopped
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store import publishing
from kfp_rlhf.trainer.store.artifact import METRICS, Artifact
from kfp_rlhf.trainer.store.folder import DRAFT, LOCK
from kfp_rlhf.trainer.store.jsonfiles import to_json
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import FREED, MANIFEST, FileEntry, Manifest
from kfp_rlhf.trainer.store.publishing import STARTED

CHECKPOINTS = "checkpoints"
SUPERSEDED = "superseded"
HELDOUT_SOURCES = "heldout_sources.json"
TRAINED_PROMPTS = "trained_prompts.parquet"
VERDICTS = "verdicts.json"  # What an endpoint has said so far, while its evaluation is unfinished.
_CLAIM_SECONDS = 60
_DRAFT = rf"\.\w+\{DRAFT}"
# All that a stage writes, drafts included. Nothing else is ever deleted.
_OURS = re.compile(
    r"((started|chosen|freed|manifest|metrics|verdicts)\.json|(steps|samples|suites|dropped)\.jsonl"
    rf"|{re.escape(HELDOUT_SOURCES)}|{re.escape(TRAINED_PROMPTS)}"
    rf"|({'|'.join(KINDS)})/(train|heldout)\.parquet"
    rf"|{CHECKPOINTS}/step-\d+/((manifest|state)\.json|steps\.jsonl|\w+/rank-\d+\.safetensors))({_DRAFT})?"
    rf"|tensorboard/events\.out\.tfevents\..+|{publishing.STAGED}/[0-9a-f]{{16}}/.+|{re.escape(LOCK)}"
)
_SUPERSEDED = re.compile(rf"{SUPERSEDED}/[0-9a-f]{{16}}/((manifest|metrics)\.json|(samples|suites)\.jsonl)({_DRAFT})?")


def is_ours(name: str, manifest: Manifest) -> bool:
    """Whether a stage wrote this file of its output. Files enter `model/` only once a manifest lists them."""
    return name in manifest.files or bool(_OURS.fullmatch(name) or _SUPERSEDED.fullmatch(name))


def supersede(evaluation: Artifact) -> Location:
    """Move an evaluation into a subfolder, which is returned, so that a new one can take its place."""
    kept = evaluation.location / SUPERSEDED / evaluation.content("")[:16]
    for name in evaluation.manifest.files:
        kept.write(name, evaluation.read(name))
    kept.write(MANIFEST, evaluation.manifest.encode())
    # With the mark of an unfinished output, what is left is known to be ours.
    evaluation.location.write(STARTED, evaluation.manifest.encode())
    evaluation.location.delete([MANIFEST, *evaluation.manifest.files])
    return kept


def remove_checkpoints(location: Location) -> None:
    names = [name for name in location.names() if name.startswith(f"{CHECKPOINTS}/")]
    _delete_in_order(location, filter(_OURS.fullmatch, names))


@dataclass(frozen=True)
class Output:
    """A stage's output. Leftovers stay until it is finished, since a live run's cannot be told from a dead one's."""

    location: Location
    manifest: Manifest

    def finished(self) -> Artifact | None:
        """The artifact, if this work is done already. Refuses a place that holds anything else worth keeping."""
        # In this order, a run that ends meanwhile does not make its files look like someone else's.
        names = self.location.names()
        started = Manifest.read(self.location, STARTED)
        if artifact := Artifact.find(self.location):
            self._require_same_work(artifact.manifest, "a finished")
            if started:
                with contextlib.suppress(RlhfError):  # Keys that only read can still reuse it.
                    self._clear_leftovers(artifact.manifest)
            return artifact
        if started and (publishing.CHOSEN in names or self._checkpoint_names()):
            self._require_same_work(started, "an unfinished")
        if freed := Manifest.read(self.location, FREED) if FREED in names else None:
            self._require_same_work(freed, "the lineage of a")
        names = [name for name in names if not name.startswith(STARTED)]
        known = (started and publishing.decided(self.location)) or freed or started
        if foreign := [name for name in names if not (known and is_ours(name, known))]:
            raise InputError(
                f"The output {self.location.uri} holds files that this stage did not write, such as {foreign[0]}. "
                "Choose an empty or a new place."
            )
        return None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Mark the output as started, which proves it writable. Bad input that is found early leaves nothing."""
        if (left := Manifest.read(self.location, STARTED)) and left.files and not publishing.decided(self.location):
            self.location.delete(list(left.files))
        if (freed := Manifest.read(self.location, FREED)) and not publishing.decided(self.location):
            self.location.delete([name for name in freed.files if name != METRICS])  # `gc` may have died halfway.
        begun = left.begun if left and left.fingerprint == self.manifest.fingerprint else None
        self.location.write(STARTED, self.manifest.model_copy(update={"begun": begun or datetime.now()}).encode())
        try:
            yield
        except Stopped:
            raise
        except RlhfError as error:
            with contextlib.suppress(RlhfError):  # The store may be what failed.
                if self.finished():  # Whoever finishes clears away the files that others are writing.
                    log.info(f"{self.location.uri} is finished, so this did no harm: {error}")
                    return
                if isinstance(error, InputError) and self.location.names() in ([], [STARTED]) and self._is_open():
                    self.location.delete([STARTED])
            raise

    def begun_at(self) -> datetime:
        """When this work was first begun, which is the same for all its attempts and ranks. It waits for the claim."""
        for _ in range(_CLAIM_SECONDS):
            started = Manifest.read(self.location, STARTED)
            if started and started.begun and started.fingerprint == self.manifest.fingerprint:
                return started.begun
            if not self._is_open():
                break
            time.sleep(1)
        return datetime.now()

    def show(self, name: str, content: bytes) -> None:
        """Update a file while the stage runs. The finished file is never overwritten, provided that it differs."""
        before = self.location.read(name)
        if self._is_open():
            self.location.swap(name, before, content)

    def publish(self, folder: Path, metrics: Mapping[str, Any]) -> Artifact:
        """Make the artifact of a local folder's files, unless another run's were chosen first."""
        if self._is_open():
            (folder / METRICS).write_text(to_json(metrics, indent=2) + "\n")
            publishing.nominate(self.location, self.manifest, folder)
        publishing.complete(self.location)
        artifact = Artifact.open(self.location.uri)
        self._clear_leftovers(artifact.manifest)
        shutil.rmtree(folder)
        self._require_same_work(artifact.manifest, "a finished")
        return artifact

    def superseded(self) -> list[Artifact]:
        """The evaluations that this same work has made here before."""
        folder = self.location / SUPERSEDED
        found = (Artifact.find(folder / name.partition("/")[0]) for name in folder.names() if name.endswith(MANIFEST))
        return [each for each in found if each and each.manifest.fingerprint == self.manifest.fingerprint]

    def checkpoint_at(self, step: int) -> Location:
        """Where all ranks write a step's files."""
        return self.location / _checkpoint_name(step)

    def complete_checkpoint(self, step: int, files: dict[str, FileEntry]) -> None:
        if not self._is_open():
            return
        self.checkpoint_at(step).write(MANIFEST, self.manifest.model_copy(update={"files": files}).encode())
        # The one before stays, to stand in for a damaged one. Later ones are damaged, or a faster run's.
        for name in [name for name in self._checkpoint_names() if name < _checkpoint_name(step)][1:]:
            old = [f"{name}/{file}" for file in (self.location / name).names() if not file.endswith(DRAFT)]
            _delete_in_order(self.location, filter(_OURS.fullmatch, old))

    def checkpoints(self) -> Iterator[Location]:
        """The complete checkpoints, newest first."""
        return (self.location / name for name in self._checkpoint_names())

    def _is_open(self) -> bool:
        """False once the artifact's files are chosen. Raises if other work has taken the place meanwhile."""
        decided = publishing.decided(self.location)
        if theirs := decided or Manifest.read(self.location, STARTED):
            self._require_same_work(theirs, "a finished" if decided else "an unfinished")
        return decided is None

    def _checkpoint_names(self) -> list[str]:
        places = (name.partition("/") for name in reversed((self.location / CHECKPOINTS).names()))
        return [f"{CHECKPOINTS}/{step}" for step, _, name in places if name == MANIFEST]

    def _clear_leftovers(self, finished: Manifest) -> None:
        kept = tuple(self._checkpoint_names()[:1]) if finished.settings.get("keep_checkpoint") else ()
        names = set(filter(_OURS.fullmatch, self.location.names())) - {MANIFEST, *finished.files}
        _delete_in_order(self.location, (name for name in names if not name.startswith(kept) or name.endswith(DRAFT)))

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


def _delete_in_order(location: Location, names: Iterable[str]) -> None:
    """Manifests go first, so that nothing half deleted looks whole. The mark of an unfinished output goes last."""
    location.delete(sorted(names, key=lambda name: (name == STARTED, not name.endswith((MANIFEST, publishing.CHOSEN)))))


def _checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}"
