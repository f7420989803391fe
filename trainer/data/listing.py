"""One address for many files: a folder, a prefix or a glob."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.location import local_path, locate, scheme
from kfp_rlhf.trainer.store.manifest import MANIFEST

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|xlsx)(\.gz)?$", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")


def list_files(uri: str) -> list[str]:
    """The files that an address stands for, in the order of their names. A single file stands for itself."""
    if scheme(uri) not in ("", "file", "s3"):
        return [uri]
    address = locate(uri).uri
    parts = address.split("/")
    fixed = next((place for place, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    if fixed < len(parts) and not _exists(address):
        folder = "/".join(parts[:fixed]) or "/"
        names = [name for name in _visible(folder) if _matches(name.split("/"), parts[fixed:])]
        if not names:
            raise InputError(f"No file matches {address}. Check the pattern.")
        return [f"{folder}/{name}" for name in names]

    names = _visible(address)
    if not names:
        return [uri]
    if artifacts := [name for name in names if name.rpartition("/")[2] == MANIFEST]:
        raise InputError(
            f"{address} holds an artifact ({artifacts[0]}), which is not raw data. Name a narrower source."
        )
    if others := [name for name in names if not _DATA_FILE.search(name)]:
        if others == names:
            raise InputError(
                f"{address} holds no JSONL, JSON, CSV, TSV, Parquet or .xlsx file, only such as {others[0]}."
            )
        say(f"Passing over {len(others)} in {address} whose names are not those of data files, such as {others[0]}.")
    return [f"{address}/{name}" for name in names if _DATA_FILE.search(name)]


def _exists(address: str) -> bool:
    """A name may hold a bracket without being a pattern."""
    if not scheme(address):
        return local_path(address).exists()
    parent, _, name = address.rpartition("/")
    return not re.search(r"[*?]", address) and any(f"{each}/".startswith(f"{name}/") for each in locate(parent).names())


def _visible(folder: str) -> list[str]:
    """Without hidden files, the `_SUCCESS` and `_temporary` of data tools, and Excel's mark on an open workbook."""
    names = locate(folder).names() if scheme(folder) else sorted(_through_links(Path(folder)))
    return [name for name in names if not any(part[:1] in "._" or part[:2] == "~$" for part in name.split("/"))]


def _through_links(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """A store never follows a link to a folder, since it also deletes. Data is often linked in."""
    if not folder.is_dir() or folder.resolve() in above:
        return
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in _through_links(entry, (*above, folder.resolve())))
        else:
            yield entry.name


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """`*` stays within a folder, and `**` is any number of folders."""
    if not path or not pattern:
        return not path and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(path, pattern[1:]) or _matches(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])
