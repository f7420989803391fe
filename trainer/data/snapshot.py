"""A run's data, frozen when the run starts: a list of the files, and a copy of each under the hash of its bytes."""

import functools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from kfp_rlhf.trainer.data.listing import list_files
from kfp_rlhf.trainer.data.sources import Source, open_source
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.jsonfiles import to_json
from kfp_rlhf.trainer.store.location import Location, locate, scheme
from kfp_rlhf.trainer.store.manifest import FileEntry
from kfp_rlhf.trainer.store.runs import SNAPSHOT_SUFFIX
from kfp_rlhf.trainer.store.scratch import scratch_folder


def open_sources(uris: Iterable[str]) -> list[Source]:
    """Each address is a file, a folder, a prefix, a glob or a snapshot."""
    sources: list[Source] = []
    for uri in uris:
        sources += _thaw(uri) if uri.endswith(SNAPSHOT_SUFFIX) else map(open_source, list_files(uri))
    return sources


def freeze(sources: Sequence[Source], copies: Location, folder: Location, name: str) -> str:
    """Write the snapshot `name` into `folder`, and return its address. Only new bytes are added to `copies`."""
    stored, entries = set(copies.names()), []
    for source in sources:
        entry = {"uri": source.uri, "content": source.content}
        if scheme(source.uri) not in ("hf", "builtin"):  # A commit on the hub is frozen already, as is the package.
            [(entry["name"], path)] = source.files()
            sha256 = source.content.removeprefix("sha256:")
            if sha256 not in stored:
                copy = Path(shutil.copyfile(path, scratch_folder() / sha256))
                if FileEntry.of(copy).sha256 != sha256:
                    raise RlhfError(f"{source.uri} changed while it was read. Run again once it is written.")
                copies.upload(sha256, copy)
            entry["copy"] = f"{copies.uri}/{sha256}"
        entries.append(entry)
    folder.write(name + SNAPSHOT_SUFFIX, to_json(entries, indent=2).encode())
    return f"{folder.uri}/{name}{SNAPSHOT_SUFFIX}"


def _thaw(uri: str) -> Iterator[Source]:
    folder, _, name = locate(uri).uri.rpartition("/")
    try:
        entries = TypeAdapter(list[dict[str, str]]).validate_json(locate(folder).read(name) or b"")
    except ValidationError:
        raise InputError(f"There is no run's snapshot at {uri}. A data file needs another ending.") from None
    for entry in entries:
        copy = functools.cache(functools.partial(_copy, entry))
        yield Source(entry["uri"], entry["content"], copy) if "copy" in entry else open_source(entry["uri"])


def _copy(entry: dict[str, str]) -> list[tuple[str, Path]]:
    copy = open_source(entry["copy"])
    if copy.content != entry["content"]:
        raise InputError(f"{copy.uri}, the snapshot's copy of {entry['uri']}, is damaged. Delete it, and run again.")
    return [(entry["name"], path) for _, path in copy.files()]
