"""A model's repository on the Hugging Face hub, at one commit. Imports no torch.

We download its files and give transformers a folder. Given a name, transformers takes a file that it could not get
for one that the model does not have.
"""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kfp_rlhf.trainer.data.hub_requests import Revision, ask_hub
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import in_parallel

# A model loads without these, and then computes something else.
_OPTIONAL = ("chat_template.jinja", "generation_config.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str

    @classmethod
    def find(cls, address: str) -> Self:
        """`NAME` or `NAME@REVISION`. Only under HF_HUB_OFFLINE does the cache say where a branch is."""
        from huggingface_hub import HfApi, errors, is_offline_mode
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        name, revision = split_address(address)
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise InputError("A name on the hub has the form OWNER/NAME or OWNER/NAME@REVISION.") from None
        if address.endswith("@") or {"", ".", ".."} & set(revision.ref.split("/")):
            raise InputError("After the @, give a branch, a tag or a commit.")
        resolve = functools.partial(
            HfApi().resolve_revision, name, revision=revision.ref, local_files_only=is_offline_mode()
        )
        return cls(name, revision.commit or ask_hub(address, resolve).resolved)

    @property
    def uri(self) -> str:
        return f"{self.name}@{self.commit}"

    @functools.cached_property
    def names(self) -> list[str]:
        """All files of the commit. The client keeps this list in its cache."""
        return sorted(ask_hub(self.uri, self._list))

    def local(self, names: Iterable[str]) -> Path:
        """The commit's folder in the hub's cache, with these files in it. Those that are there need no request."""
        from huggingface_hub import hf_hub_download

        download = functools.partial(hf_hub_download, self.name, revision=self.commit)
        names = list(names)
        ask_hub(self.uri, lambda: in_parallel(download, names))
        return self._folder

    def read(self, name: str) -> bytes:
        return (self.local([name]) / name).read_bytes()

    @property
    def _folder(self) -> Path:
        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        return cache / "--".join(["models", *self.name.split("/")]) / "snapshots" / self.commit

    def _list(self) -> list[str]:
        from huggingface_hub import HfApi, errors, get_cached_repo_tree, is_offline_mode, snapshot_download
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

        def cached() -> list[str]:
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                return [file.path for file in get_cached_repo_tree(self.name, revision=self.commit)]
            return []

        if names := cached():
            return names
        if is_offline_mode() and self._folder.is_dir():  # Another tool filled the cache, and kept no list.
            self._require_known(_OPTIONAL)
            return [file.relative_to(self._folder).as_posix() for file in self._folder.rglob("*") if file.is_file()]
        with disable_progress_bars():
            snapshot_download(self.name, revision=self.commit, allow_patterns=["config.json"])
        return cached() or HfApi().list_repo_files(self.name, revision=self.commit)  # The cache may be read-only.

    def _require_known(self, names: Iterable[str]) -> None:
        """The cache has each of these files, or remembers that the commit does not."""
        from huggingface_hub import try_to_load_from_cache

        for name in names:
            if try_to_load_from_cache(self.name, name, revision=self.commit) is None:
                raise InputError(
                    f"HF_HUB_OFFLINE is set, and the hub's cache does not say whether {self.uri} has a {name}. "
                    "Run once without that variable, or give the model as a folder."
                )


def split_address(address: str) -> tuple[str, Revision]:
    name, _, revision = address.partition("@")
    return name, Revision.parse(revision)
