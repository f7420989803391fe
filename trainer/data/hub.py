"""One split of a data set on the Hugging Face hub, pinned to a commit.

`datasets` says which files make up the split, and our own readers read them: its readers would turn `007` into a
number and `NA` into nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlencode

from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line, suggest
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.patience import is_outage
from kfp_rlhf.trainer.store.scratch import scratch_folder

_OPTIONS = ("config", "split", "revision")
_downloads = functools.cache(scratch_folder)


@dataclass(frozen=True)
class HubSplit:
    name: str
    options: dict[str, str]  # `config` and `split`, where the user gave them.
    commit: str

    @classmethod
    def find(cls, uri: str) -> Self:
        """This needs no `datasets`, which a launcher does not have."""
        name, options = _parse(uri)
        from huggingface_hub import HfApi

        with _explained(uri):
            commit = str(HfApi().dataset_info(name, revision=options.pop("revision", None)).sha)
        return cls(name, dict(sorted(options.items())), commit)

    @property
    def uri(self) -> str:
        return f"hf://{self.name}?{urlencode(self.options | {'revision': self.commit})}"

    @property
    def content(self) -> str:
        return " ".join(f"{name}:{value}" for name, value in ({"revision": self.commit} | self.options).items())

    def download(self) -> Iterator[tuple[str, Path]]:
        from huggingface_hub import hf_hub_download

        for path in self._paths:
            with _explained(self.uri):
                local = hf_hub_download(
                    self.name, path, repo_type="dataset", revision=self.commit, cache_dir=_downloads()
                )
            yield f"{self.name}/{path}", Path(local)

    @functools.cached_property
    def _paths(self) -> list[str]:
        import datasets

        uri = self.uri
        # `datasets` prefers a local folder of the same name, whose content the commit does not cover.
        if Path(self.name).exists():
            raise InputError(f"The local path {self.name} hides {uri}. Run the command in another folder.")
        with _explained(uri):
            config = datasets.load_dataset_builder(self.name, self.options.get("config"), revision=self.commit).config
        if config.data_files is None:  # It fell back on an old copy in its cache.
            raise RlhfError(f"Cannot read {uri}: the hub did not list its files. Try again later.")
        splits = {str(split): urls for split, urls in config.data_files.items()}
        split = self.options.get("split", next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(f"{uri} has no split '{split}'. Name one with split=. {suggest(split, splits)}")
        paths = [url.partition(f"@{self.commit}/")[2] for url in splits[split]]
        if not all(paths):
            raise InputError(f"{uri} keeps its files outside its repository. Give their own addresses as sources.")
        return paths


def _parse(uri: str) -> tuple[str, dict[str, str]]:
    name, _, query = uri[len("hf://") :].partition("?")
    pairs = parse_qsl(query, keep_blank_values=True)
    options = dict(pairs)
    if not name or "@" in name or name.count("/") > 1 or len(options) < len(pairs) or not all(options.values()):
        raise InputError(f"{public(uri)} is not of the form hf://OWNER/NAME?config=…&split=…&revision=….")
    for option in options:
        if option not in _OPTIONS:
            raise InputError(f"hf://{name} has an unknown option '{option}'. {suggest(option, _OPTIONS)}")
    return name, options


@contextlib.contextmanager
def _explained(uri: str) -> Iterator[None]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    failed = f"Cannot read {uri}"
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise InputError(f"{failed}: HF_HUB_OFFLINE is set. Unset it, or give the data as a file.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{failed}: it has no such revision. Give a branch, a tag or a commit.") from None
    except errors.HfHubHTTPError as error:
        answer = f"{failed}: the hub answered {error.response.status_code}."
        if is_outage(error.response.status_code):
            raise RlhfError(f"{answer} Try again later.") from None
        raise InputError(f"{answer} Check the name, and set HF_TOKEN for a private or gated data set.") from None
    except (OSError, httpx.HTTPError) as error:
        if isinstance(error, FileNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            raise InputError(f"{failed}: {first_line(error)}. Check that it holds data files.") from None
        raise RlhfError(f"{failed}: {first_line(error)}. Check the network and HF_ENDPOINT.") from None
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{failed}: {' '.join(str(error).splitlines()[:2])}") from None
