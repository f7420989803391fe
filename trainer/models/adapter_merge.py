"""A PEFT adapter as a model: its base's files with its own on top, and the weights of the two merged."""

import json
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.export import write_shards
from kfp_rlhf.trainer.models.files import (
    ADAPTER_CONFIG,
    CONFIG,
    MERGED_CONFIG,
    TOKENIZER_CONFIG,
    ModelFiles,
    adapted_config,
)
from kfp_rlhf.trainer.models.leftovers import leftover_tensors
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import classifier_class
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.models.towers import language_class, text_body
from kfp_rlhf.trainer.store import digest, scratch_folder
from kfp_rlhf.trainer.store.cache import filled

_TABLE = re.compile(r"\.(embed_tokens|embed_in|embed_out|embeddings|word_embeddings|wte|lm_head)\.(?!token_adapter)")
_WHOLE_TABLE = re.compile(rf"{_TABLE.pattern}(base_layer\.)?weight$")
_WEIGHTS = "model.safetensors"


def small_folder(adapter: Path, base: ModelSource) -> Path:
    """A folder with the merged model's configuration and tokenizer."""
    origin = (base.fetch_small or base.fetch)()
    ours, theirs = ModelFiles.in_folder(adapter), ModelFiles.in_folder(origin)
    links = {name: origin / name for name in (theirs.beside_weights() if base.without_code else theirs.small())}
    if TOKENIZER_CONFIG in ours.names:  # The files of two tokenizers must not mix.
        links = {name: path for name, path in links.items() if name not in theirs.of_the_tokenizer()}
    links |= {name: adapter / name for name in ours.small()}
    folder = _linked({name: path for name, path in links.items() if name not in (CONFIG, ADAPTER_CONFIG)})
    config = ours.parsed(MERGED_CONFIG) or _with_tables(adapted_config(theirs.parsed(CONFIG), ours), ours, adapter)
    (folder / CONFIG).write_text(json.dumps({k: v for k, v in config.items() if k != "transformers_weights"}))
    return folder


def merged_folder(adapter: Path, base: ModelSource, content: str) -> Path:
    """`small_folder` with the weights. A machine's processes merge them once, in the cache."""
    folder, origin = small_folder(adapter, base), base.fetch()
    files = ModelFiles.in_folder(origin)
    size = 2 * sum((origin / name).stat().st_size for name in files.weights())  # Most are stored in half precision.

    def merge(_: str, file: Path) -> None:
        log.info(f"Merging the adapter into its base, {base.uri}.")
        # Transformers would apply an adapter that lies beside the weights.
        names = {*(files.beside_weights() if base.without_code else files.small()), *files.weights()} - {ADAPTER_CONFIG}
        plain = _linked({name: origin / name for name in names})
        pretrained = Pretrained(replace(base, fetch=lambda: plain, fetch_small=None), 2, "default")
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            tensors = _merged(pretrained, adapter, ModelFiles.in_folder(folder).parsed(CONFIG))
        write_shards({file.name: tensors}, iter(tensors.items()), file.parent)

    key = digest(["merged", content, peft.__version__, transformers.__version__])
    (folder / _WEIGHTS).symlink_to(filled(key, {_WEIGHTS: size}, lambda *_: True, merge) / _WEIGHTS)
    return folder


def _linked(files: dict[str, Path]) -> Path:
    folder = scratch_folder()
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.absolute())
    return folder


def _with_tables(config: dict[str, Any], files: ModelFiles, adapter: Path) -> dict[str, Any]:
    """An adapter may bring a table of another size, or change only one of two tables that were tied."""
    text, shapes = config.get("text_config", config), _read(files, adapter, "meta")
    indices = files.parsed(ADAPTER_CONFIG).get("trainable_token_indices") or []
    tokens = [token for each in (indices.values() if isinstance(indices, dict) else [indices]) for token in each]
    if sizes := [len(like) for name, like in shapes.items() if _WHOLE_TABLE.search(name)]:
        text["vocab_size"] = sizes[0]
    elif tokens:
        text["vocab_size"] = max(text.get("vocab_size", 0), max(tokens) + 1)
    if any(map(_TABLE.search, shapes)):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    return config


def _read(files: ModelFiles, adapter: Path, device: str) -> dict[str, Tensor]:
    try:
        return dict(load_state_dict(adapter / files.adapter_weights(), map_location=device))
    except Exception as error:  # A damaged file makes the libraries fail in ways of all kinds.
        raise InputError(f"Cannot read the adapter's {files.adapter_weights()}: {first_line(error)}.") from None


def _merged(base: Pretrained, adapter: Path, config: dict[str, Any]) -> dict[str, Tensor]:
    """In fp32, since an adapter's change is smaller than half precision can hold."""
    files, text = ModelFiles.in_folder(adapter), config.get("text_config", config)
    if scores := any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        labels = len(config.get("id2label") or range(2))
        model, fresh = base.load(classifier_class(base), new_head=True, num_labels=labels, problem_type=None)
    else:
        model, fresh = base.load(language_class(base.config))
    leftovers = {} if scores else leftover_tensors(model, base.folder)
    tied = dict(model.all_tied_weights_keys) if text.get("tie_word_embeddings") is not False else {}
    _resize(model.float(), text.get("vocab_size"))

    weights = _under_its_names(_read(files, adapter, "cpu"), model)
    if lacking := [name for name in fresh if f"base_model.model.{name}" not in weights]:
        raise InputError(f"The adapter has no {min(lacking)}, and nor has its base, {base.uri}.")
    try:
        adapted = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(str(adapter)))
        report = peft.set_peft_model_state_dict(adapted, weights)
        _require_all_used(report, model)
        _untie(model)
        model = adapted.merge_and_unload()
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        said = " ".join(str(error).split()[:40])
        raise InputError(f"PEFT cannot merge the adapter into its base, {base.uri}: {said}") from None
    state = {name: values for name, values in model.state_dict().items() if name not in tied}
    return {**revert_weight_conversion(model, state), **leftovers}


@torch.no_grad()
def _resize(model: PreTrainedModel, size: int | None) -> None:
    """New rows start from the mean, not at random, in case the adapter leaves some as they are."""
    rows = len(model.get_input_embeddings().weight)
    if size not in (None, rows):
        model.resize_token_embeddings(size, mean_resizing=False)
        for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            table.weight[rows:] = table.weight[:rows].mean(0)


def _under_its_names(weights: dict[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """An adapter of a multimodal model may have been trained on its text model alone."""
    body = text_body(model)
    path = next(name for name, module in model.named_modules() if module is body)
    if body is model.base_model or any("language_model" in name or f".{path}." in name for name in weights):
        return weights
    return {name.replace("base_model.model.model.", f"base_model.model.{path}.", 1): w for name, w in weights.items()}


def _require_all_used(report: Any, model: PreTrainedModel) -> None:
    """PEFT goes on without a word, and the result would be the base model, or a part of the adapter."""
    if report.unexpected_keys:
        raise ValueError(f"the base has no place for {min(report.unexpected_keys)}.")
    body = {*text_body(model).parameters()}
    names = {f"base_model.model.{name}" for name, weight in model.named_parameters() if weight in body}
    if missing := [name for name in report.missing_keys if ".default" in name and name in names]:
        raise ValueError(f"its file has no {min(missing)}.")


def _untie(model: PreTrainedModel) -> None:
    """Merging adds each table's factors to its weight, so a weight that two tables share would get both."""
    head = model.get_output_embeddings()
    for table in (model.get_input_embeddings(), head):
        if head is not None and isinstance(table, peft.tuners.tuners_utils.BaseTunerLayer):
            layer = table.get_base_layer()
            layer.weight = nn.Parameter(layer.weight.data.clone())
