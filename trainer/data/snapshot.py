"""A run's data, frozen when the run starts: a list of the files, and a copy of each under the hash of its bytes."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from kfp_rlhf.trainer.data.listing import Listed, list_files, require_few
from kfp_rlhf.trainer.data.sources import POOLED, TEST_SPLIT, Source, open_file, open_source
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.jsonfiles import to_json
from kfp_rlhf.trainer.store.location import Location, in_parallel, locate, scheme
from kfp_rlhf.trainer.store.manifest import FileEntry
from kfp_rlhf.trainer.store.runs import SNAPSHOT_SUFFIX
from kfp_rlhf.trainer.store.scratch import scratch_folder


def open_sources(uris: Iterable[str]) -> list[Source]:
    """The files of one setting, each once. Each address is a file, a folder, a prefix, a glob or a snapshot."""
    found: list[Source | Listed] = []
    for uri in uris:
        found += _thaw(uri) if uri.endswith(SNAPSHOT_SUFFIX) else list_files(uri)
        require_few(len(found), f"{uri} and the sources before it")
    downloads = _download([each for each in found if isinstance(each, Listed)])

    sources: dict[tuple[str, str], Source] = {}
    for each in found:
        source = each if isinstance(each, Source) else _open(each, downloads)
        # A file that is also named on its own is no test split, whatever its name.
        if sources.setdefault(source.identity, source).is_test_split:
            sources[source.identity] = source
    mark = POOLED if len(sources) > 1 else ""
    return [replace(each, content=each.content.removesuffix(POOLED) + mark) for each in sources.values()]


def _open(file: Listed, downloads: dict[str, Path]) -> Source:
    if not file.name:
        return open_source(file.uri)
    source = open_file(file.uri, file.name, downloads.get(file.uri) or Path(file.uri))
    return replace(source, content=source.content + TEST_SPLIT) if file.is_test_split else source


def _download(files: Sequence[Listed]) -> dict[str, Path]:
    """A bucket's files share one entry of the cache, since each entry keeps a file open and is counted by the next."""
    buckets = defaultdict(list)
    for file in files:
        if file.version:
            _, _, bucket, key = file.uri.split("/", 3)
            buckets[f"s3://{bucket}"].append((key, file.version))
    if not buckets:
        return {}
    from kfp_rlhf.trainer.store.bucket import Bucket

    return {f"{uri}/{key}": path for uri in buckets for key, path in Bucket(uri).copies(dict(buckets[uri])).items()}


def freeze(sources: Sequence[Source], copies: Location, folder: Location, name: str) -> str:
    """Write the snapshot `name` into `folder`, and return its address. Only new bytes are added to `copies`."""
    stored, drafts = set(copies.names()), scratch_folder()
    entries, new = [], {}
    for source in sources:
        entry = {"uri": source.uri, "content": source.content}
        if scheme(source.uri) not in ("hf", "builtin"):  # A commit on the hub is frozen already, as is the package.
            [(entry["name"], path)] = source.files()
            entry["copy"] = f"{copies.uri}/{_sha256(entry)}"
            if _sha256(entry) not in stored:
                new[_sha256(entry)] = source.uri, path
        entries.append(entry)

    def store(sha256: str) -> None:
        uri, path = new[sha256]
        copy = Path(shutil.copyfile(path, drafts / sha256))
        if FileEntry.of(copy).sha256 != sha256:
            raise RlhfError(f"{uri} changed while it was read. Run again once it is written.")
        copies.upload(sha256, copy)
        copy.unlink(missing_ok=True)

    in_parallel(store, new)
    folder.write(name + SNAPSHOT_SUFFIX, to_json(entries, indent=2).encode())
    return f"{folder.uri}/{name}{SNAPSHOT_SUFFIX}"


def _thaw(uri: str) -> list[Source]:
    """The copies are fetched together, when the first is read."""
    folder, _, name = locate(uri).uri.rpartition("/")
    try:
        entries = TypeAdapter(list[dict[str, str]]).validate_json(locate(folder).read(name) or b"")
    except ValidationError:
        raise InputError(f"There is no run's snapshot at {uri}. A data file needs another ending.") from None
    fetch = functools.cache(lambda: _fetch({entry["copy"] for entry in entries if "copy" in entry}))
    return [
        Source(entry["uri"], entry["content"], functools.partial(_checked, entry, fetch))
        if "copy" in entry
        else open_source(entry["uri"])
        for entry in entries
    ]


def _fetch(copies: set[str]) -> dict[str, Path]:
    remote = [uri for uri in copies if scheme(uri) == "s3"]
    paths = {uri: Path(uri) for uri in copies}
    if remote:
        from kfp_rlhf.trainer.store.bucket import bucket_and_key

        folder = scratch_folder()
        paths |= {uri: folder / str(number) for number, uri in enumerate(remote)}

        def download(uri: str) -> None:
            bucket, key = bucket_and_key(uri)
            bucket.download(key, paths[uri])

        in_parallel(download, remote)
    return paths


def _checked(entry: dict[str, str], fetch: Callable[[], dict[str, Path]]) -> list[tuple[str, Path]]:
    path = fetch()[entry["copy"]]
    if open_file(entry["copy"], "", path).content != f"sha256:{_sha256(entry)}":
        raise InputError(
            f"{entry['copy']}, the snapshot's copy of {entry['uri']}, is damaged. Delete it, and run again."
        )
    return [(entry["name"], path)]


def _sha256(entry: dict[str, str]) -> str:
    return entry["content"].split()[0].removeprefix("sha256:")
