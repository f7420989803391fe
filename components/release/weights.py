"""Checks that a model's files are still those that were judged, before it goes into production."""

from kfp_rlhf.trainer.errors import Damaged
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store import Artifact, FileEntry, digest, locate

_FORMAT_1_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py")


def require_whole(uri: str, content: str) -> str:
    """Reads every byte, and returns the content as an evaluation would give it today."""
    if not content.startswith("sha256:"):  # A commit on the hub and a built-in model cannot change.
        return content
    if artifact := Artifact.at(uri):
        artifact.verify("model/")
        found = f"sha256:{artifact.content('model/')}"
    else:
        found = ModelSource.find(uri).content
    if found != content and (artifact or _content_in_format_1(uri) != content):
        raise Damaged(f"The files at {uri} are not those that were judged. Restore them.")
    return found


def _content_in_format_1(uri: str) -> str:
    """Release 0.1.0 knew a plain folder by fewer of its files."""
    location = locate(uri)
    names = [name for name in location.names() if "/" not in name and name.endswith(_FORMAT_1_FILES)]
    folder = location.local(names)
    return "sha256:" + digest({f"model/{name}": FileEntry.of(folder / name).sha256 for name in names})
