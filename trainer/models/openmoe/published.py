"""A published checkpoint, as a folder that the Auto classes load.

Its config.json is a Llama's, with token ids that are not its tokenizer's, and the tokenizer is another model's.
"""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download
from huggingface_hub.errors import StrictDataclassError
from tokenizers import processors
from transformers import PreTrainedTokenizerFast, T5Tokenizer

from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.models.openmoe.config import SIZE_FIELDS, OpenMoeConfig

TOKENIZER = "google/umt5-small"
_WEIGHTS = (
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
)
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
_OPTIONAL_FIELDS = ("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "capacity_factor")


def download(name: str, revision: str) -> Path:
    """A hub model's files, with its pickled weights only if it has no others."""
    for weights in _WEIGHTS:
        try:
            patterns = ["config.json", *_TOKENIZER_FILES, *weights]
            offline = is_offline_mode()  # The client's 1.x would still ask the hub for the list of files.
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=offline))
        except OSError as error:
            raise RlhfError(f"The hub did not serve {name}: {first_line(error)}.") from None
        if _matching(folder, weights):
            break
    return folder


def adopt(published: Path, folder: Path) -> Path:
    """Fills the empty `folder`. The weights are linked, not copied, for their keys are converted as they load."""
    config = adopted_config(json.loads((published / "config.json").read_bytes()))
    weights = next(filter(None, (_matching(published, patterns) for patterns in _WEIGHTS)), None)
    if weights is None:
        raise InputError("It has no weights (model.safetensors or pytorch_model.bin, whole or in shards).")
    for file in weights:
        (folder / file.name).symlink_to(file.resolve())
    config.to_json_file(folder / "config.json")
    _tokenizer(published).save_pretrained(folder)
    return folder


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


def adopted_config(published: dict[str, Any]) -> OpenMoeConfig:
    required = ("vocab_size", *SIZE_FIELDS)
    if lacking := [name for name in required if name not in published]:
        raise InputError(f"Its config.json lacks {', '.join(lacking)}.")
    if published.get("hidden_act", "swiglu") != "swiglu":
        raise InputError(f"Its config.json has hidden_act {published['hidden_act']!r}, where OpenMoE has 'swiglu'.")
    values = {name: published[name] for name in (*required, *_OPTIONAL_FIELDS) if name in published}
    try:
        return OpenMoeConfig(
            num_local_experts=values.pop("num_experts"), architectures=["OpenMoeForCausalLM"], **values
        )
    except StrictDataclassError as error:
        raise InputError(f"Its config.json is wrong: {error.__cause__}.") from None


def _tokenizer(published: Path) -> PreTrainedTokenizerFast:
    """umT5's, made to start a text with <pad> and to add no </s>. T5's class would undo that whenever it loads."""
    has_own = (published / "tokenizer.json").exists()
    try:
        if not has_own:  # Where it cannot reach this file, the class would make up an empty vocabulary.
            hf_hub_download(TOKENIZER, "tokenizer.json")
        t5 = T5Tokenizer.from_pretrained(published if has_own else TOKENIZER)
    except Exception as error:  # A damaged file makes the libraries fail in ways of all kinds.
        raise InputError(
            f"Its tokenizer does not load: {first_line(error)}. "
            f"Put the tokenizer.json and tokenizer_config.json of {TOKENIZER} beside the weights."
        ) from None
    backend, start = t5.backend_tokenizer, t5.pad_token
    backend.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, t5.pad_token_id)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=start,
        pad_token=start,
        eos_token=t5.eos_token,
        unk_token=t5.unk_token,
        chat_template=t5.chat_template,
    )
