"""A published checkpoint, as a folder that the Auto classes load.

Its config.json is a Llama's, with token ids that are not its tokenizer's, and the tokenizer is another model's.
"""

import json
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from tokenizers import processors
from transformers import PreTrainedTokenizerFast, T5Tokenizer

from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.models.openmoe.config import SIZE_FIELDS, OpenMoeConfig
from kfp_rlhf.trainer.models.repository import Repository

# At a fixed commit, because a fingerprint covers only the checkpoint.
TOKENIZER, TOKENIZER_COMMIT = "google/umt5-small", "8c63c2b77efbf8e41206a2c8d994846cc9392360"
_WEIGHTS = (
    ["model*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
)
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_OPTIONAL_FIELDS = ("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "capacity_factor")


def adopt(published: Path, folder: Path) -> Path:
    """Fills the empty `folder`. The weights are linked, not copied, for their keys are converted as they load."""
    config = adopted_config(json.loads((published / "config.json").read_bytes()))
    formats = ([file for pattern in patterns for file in published.glob(pattern)] for patterns in _WEIGHTS)
    if not (weights := next(filter(None, formats), [])):
        raise InputError("It has no weights (model.safetensors or pytorch_model.bin, whole or in shards).")
    for file in weights:
        (folder / file.name).symlink_to(file.resolve())
    config.to_json_file(folder / "config.json")
    _tokenizer(published).save_pretrained(folder)
    return folder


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
    remedy = f"Put the tokenizer.json and tokenizer_config.json of {TOKENIZER} beside the weights."
    folder = published
    if not (published / "tokenizer.json").exists():  # Without it, T5's class would make up an empty vocabulary.
        umt5 = Repository(TOKENIZER, TOKENIZER_COMMIT)
        try:
            folder = umt5.local({"tokenizer.json", *(name for name in _TOKENIZER_FILES if name in umt5.names)})
        except InputError as error:
            raise InputError(f"It has no tokenizer. {error} {remedy}") from None
    try:
        t5 = T5Tokenizer.from_pretrained(folder)
    except Exception as error:  # A damaged file makes the libraries fail in ways of all kinds.
        raise InputError(f"Its tokenizer does not load: {first_line(error)}. {remedy}") from None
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
