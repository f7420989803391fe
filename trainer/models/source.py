"""What a model setting names: a hub model, a folder, an artifact or a built-in tiny model. Imports no torch."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kfp_rlhf.trainer.config.mixtures import is_published_openmoe
from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import in_parallel, local_path, locate, scheme
from kfp_rlhf.trainer.store.manifest import FileEntry, digest
from kfp_rlhf.trainer.store.scratch import scratch_folder

TINY, TEST_OPENMOE = "builtin://tiny-llama", "builtin://openmoe-test"
BUILT_IN: dict[str, dict[str, Any]] = {  # What checks need to know of them before they are built.
    TINY: {"model_type": "llama", "num_hidden_layers": 2},
    TEST_OPENMOE: {"model_type": "openmoe", "num_hidden_layers": 4, "num_local_experts": 8},
}
_WEIGHTS = (".safetensors", ".bin")
_MODEL_FILES = (*_WEIGHTS, ".json", ".jinja", ".model", ".txt", ".py")


@dataclass(frozen=True)
class ModelSource:
    uri: str
    content: str
    fetch: Callable[[], Path | str]  # Gives what `from_pretrained` takes: a local folder, or a hub name.
    revision: str | None = None
    function: str | None = None  # A judge may be this function, in the Python file that `fetch` gives.
    config: Callable[[], Any] = dict  # Gives what its config.json holds, and fetches no weights.
    trusted: bool = False  # Whether code that comes with the model may run.
    download_bytes: int = 0  # What `fetch` takes from a bucket. The hub's files are not counted.

    def trusting(self, trusted: bool) -> "ModelSource":
        return replace(self, trusted=trusted)

    @staticmethod
    def find(uri: str, setting: str = "model") -> "ModelSource":
        try:
            if uri in BUILT_IN:
                return ModelSource(uri, f"{uri}:1", lambda: _build_tiny(uri), config=BUILT_IN[uri].copy)
            if setting == "judge" and (match := re.fullmatch(r"(.+\.py):(\w+)", uri)):
                return _function(*match.groups())
            if scheme(uri) or local_path(uri).exists() or uri.startswith((".", "/", "~")) or uri.count("/") > 1:
                return _stored(uri)
            return _on_the_hub(uri)
        except InputError as error:
            raise InputError(f"Cannot use '{public(uri)}' as the {setting.replace('_', ' ')}. {error}") from None


def _build_tiny(uri: str) -> Path:
    from kfp_rlhf.trainer.models.tiny import build_test_openmoe, build_tiny_llama

    return (build_tiny_llama if uri == TINY else build_test_openmoe)(scratch_folder())


def _adapted(source: ModelSource, config: bytes) -> ModelSource:
    """OpenMoE's published checkpoints call themselves Llamas, and need another config and a tokenizer to load."""

    def fetch() -> Path:
        from kfp_rlhf.trainer.models.openmoe.published import adopt, download

        published = download(source.uri, source.revision) if source.revision else Path(source.fetch())
        try:
            return adopt(published, scratch_folder())
        except InputError as error:
            raise InputError(f"Cannot load {source.uri} as OpenMoE. {error}") from None

    source = replace(source, config=lambda: _parsed(config))
    return replace(source, fetch=fetch) if is_published_openmoe(_parsed(config)) else source


def _function(file: str, name: str) -> ModelSource:
    source = open_source(file)
    [(_, path)] = source.files()
    return ModelSource(f"{source.uri}:{name}", f"{source.content}:{name}", lambda: path, function=name)


def _stored(uri: str) -> ModelSource:
    location = locate(uri)
    in_a_bucket = scheme(location.uri) == "s3"
    if artifact := Artifact.at(location.uri):
        if not artifact.files("model/"):
            raise InputError(f"It is a {artifact.manifest.stage} artifact, which holds no model.")
        source = ModelSource(artifact.uri, f"sha256:{artifact.content('model/')}", lambda: artifact.fetch("model/"))
        size = sum(entry.size for entry in artifact.files("model/").values()) if in_a_bucket else 0
        return replace(source, config=lambda: _parsed(artifact.read("model/config.json")), download_bytes=size)

    config = location.read("config.json")
    if config is None:
        raise InputError(f"There is neither a finished artifact nor a model folder (config.json) at {location.uri}.")
    names = [name for name in location.names() if "/" not in name and name.endswith(_MODEL_FILES)]
    if not any(name.endswith(_WEIGHTS) for name in names):
        raise InputError("Its folder holds no weights (model.safetensors).")
    # A plain folder has no manifest, so one in a bucket must come down to be hashed.
    folder = location.local(names)
    content = digest(dict(in_parallel(lambda name: (f"model/{name}", FileEntry.of(folder / name).sha256), names)))
    size = sum((folder / name).stat().st_size for name in names) if in_a_bucket else 0
    return _adapted(ModelSource(location.uri, f"sha256:{content}", lambda: folder, download_bytes=size), config)


def _on_the_hub(name: str) -> ModelSource:
    from huggingface_hub import errors, hf_hub_download

    try:
        # The cache files it under its commit, and answers when the hub is out of reach.
        config = Path(hf_hub_download(name, "config.json"))
    except (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError, OSError) as error:
        response: Any = getattr(error, "response", None)
        if response is not None and (response.status_code >= 500 or response.status_code == 429):
            raise RlhfError(f"The hub did not serve {name}: {first_line(error)}.") from None
        raise InputError(
            f"It is not a folder here, and the Hugging Face hub gave no such model ({type(error).__name__}). "
            "Check the name and the network, and set HF_TOKEN for a private or gated model."
        ) from None
    source = ModelSource(name, f"revision:{config.parent.name}", lambda: name, revision=config.parent.name)
    return _adapted(source, config.read_bytes())


def _parsed(config: bytes) -> Any:
    try:
        return json.loads(config)
    except ValueError as error:
        raise InputError(f"Its config.json is not valid JSON: {first_line(error)}.") from None
