"""Publishes a run's local files as an artifact. Any number of runs may do so at once, and any may die meanwhile.

Each run uploads to a folder of its own, and one conditional write chooses among them. Any run may then move the
chosen files into place. All write the same bytes there, so not even a run that was paused for an hour can tear them.
"""

import contextlib
from pathlib import Path

from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.location import Location, in_parallel
from kfp_rlhf.trainer.store.manifest import MANIFEST, FileEntry, Manifest, digest

# The future manifest. It marks an unfinished output as ours, and lists files only if they are to be removed.
STARTED = "started.json"
STAGED = "staged"
CHOSEN = "chosen.json"  # The future manifest, with its files. It is deleted once the manifest is there.


def decided(location: Location) -> Manifest | None:
    """The artifact's manifest, from the moment that its files are chosen."""
    chosen = Manifest.read(location, CHOSEN)  # Read it first, or it could come and go between the two reads.
    return Manifest.read(location, MANIFEST) or chosen


def nominate(location: Location, manifest: Manifest, folder: Path) -> None:
    """Offer a local folder's files, which may be moved away. The first offer to be complete is chosen."""
    names = Folder(folder).names()
    entries = in_parallel(lambda name: FileEntry.of(folder / name), names)
    manifest = manifest.model_copy(update={"files": dict(zip(names, entries, strict=True))})
    staging = location / _staging(manifest)
    try:
        in_parallel(lambda name: staging.upload(name, folder / name), names)
    except RlhfError:
        with contextlib.suppress(RlhfError):  # On a full disk, each try would leave less room for the next.
            staging.delete(names)
        raise
    location.swap(CHOSEN, None, manifest.encode())


def complete(location: Location) -> None:
    """Move the chosen files into place. The manifest goes last, so a half-written artifact does not exist."""
    chosen = Manifest.read(location, CHOSEN)
    if chosen is None or location.read(MANIFEST):
        return
    in_parallel(lambda name: location.move(f"{_staging(chosen)}/{name}", name), chosen.files)
    sizes = {name: file.size for name, file in location.files().items()}
    if lost := [name for name, entry in chosen.files.items() if sizes.get(name) != entry.size]:
        location.write(STARTED, chosen.encode())  # With its files listed, the next run knows them for ours.
        location.delete([CHOSEN])
        raise RlhfError(f"{location.uri}/{lost[0]} was removed on its way there. The same command resumes.")
    location.write(MANIFEST, chosen.encode())


def _staging(manifest: Manifest) -> str:
    return f"{STAGED}/{digest({name: entry.sha256 for name, entry in manifest.files.items()})[:16]}"
