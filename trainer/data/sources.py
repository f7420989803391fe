"""Where raw data comes from: a URI becomes local files, and a name for their content."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from kfp_rlhf.trainer.data.hub import HubSplit
from kfp_rlhf.trainer.data.web import download
from kfp_rlhf.trainer.errors import InputError, suggest
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.location import local_path, locate, scheme
from kfp_rlhf.trainer.store.manifest import FileEntry
from kfp_rlhf.trainer.store.scratch import scratch_folder

BUILTIN = Path(__file__).parent / "builtin"


@dataclass(frozen=True)
class Source:
    uri: str  # Absolute, and without credentials.
    content: str
    # Local files, by the names that messages call them. The hub's are downloaded only when they are read.
    files: Callable[[], Iterable[tuple[str, Path]]] = field(compare=False, repr=False)


def open_source(uri: str) -> Source:
    match scheme(uri):
        case "" | "file":
            path = local_path(uri)
            return _one_file(str(path), path.name, path)
        case "builtin":
            return _builtin(uri)
        case "s3":
            return _from_bucket(uri)
        case "http" | "https":
            path = download(uri, scratch_folder() / "download")
            return _one_file(public(uri), PurePosixPath(unquote(urlsplit(uri).path)).name or public(uri), path)
        case "hf":
            split = HubSplit.find(uri)
            return Source(split.uri, split.content, split.download)
    raise InputError(f"Cannot read data from {public(uri)}. Give a path, or a file://, s3://, https:// or hf:// URI.")


def _one_file(uri: str, name: str, path: Path) -> Source:
    try:
        if path.is_dir():
            raise InputError(f"{uri} is a folder, where a data file is needed.")
        if not path.exists():
            raise InputError(f"There is no file {uri}. Check the path.")
        if not path.is_file():
            raise InputError(f"{uri} is a pipe or a device, and data is read more than once. Save it to a file.")
        entry = FileEntry.of(path)
    except OSError as error:
        raise InputError(f"Cannot read {uri}: {error.strerror}. Check the path and its permissions.") from None
    return Source(uri, f"sha256:{entry.sha256}", partial(list, [(name, path)]))


def _builtin(uri: str) -> Source:
    known = {f"builtin://{path.relative_to(BUILTIN).as_posix()}": path for path in sorted(BUILTIN.glob("*/*.jsonl"))}
    if uri not in known:
        raise InputError(f"There is no built-in data set {uri}. {suggest(uri, known)}")
    return _one_file(uri, known[uri].name, known[uri])


def _from_bucket(uri: str) -> Source:
    location = locate(uri)
    parent, _, name = location.uri.rpartition("/")
    if "://" in parent and name not in (".", "..") and (path := locate(parent).local([name]) / name).is_file():
        return _one_file(location.uri, name, path)
    if inside := location.names():
        raise InputError(f"{location.uri} is a folder. Name each data file in it, such as {inside[0]}, as a source.")
    raise InputError(f"There is no file {location.uri}. Check the key.")
