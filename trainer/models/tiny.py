"""Tiny random models that read bytes, for trying the pipeline with no network."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.core_model_loading import revert_weight_conversion

from kfp_rlhf.trainer.models.openmoe import OpenMoeConfig

_END = "<|end|>"
_VOCABULARY = {token: id_ for id_, token in enumerate([_END, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
_TOKENS = {"vocab_size": len(_VOCABULARY), "bos_token_id": None, "eos_token_id": _VOCABULARY[_END]}


def build_tiny_llama(folder: Path) -> Path:
    config = LlamaConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        **_TOKENS,
    )
    return _build(config, folder)


def build_test_openmoe(folder: Path) -> Path:
    return _build(OpenMoeConfig.of_size("test", **_TOKENS), folder)


def _build(config: PreTrainedConfig, folder: Path) -> Path:
    """Always the same model, whatever the caller's seed."""
    tokenizer = Tokenizer(models.BPE(_VOCABULARY, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    # Not the model's `save_pretrained`, which writes only in the first of several processes.
    config.save_pretrained(folder)
    save_file(revert_weight_conversion(model, model.state_dict()), folder / "model.safetensors")
    return folder
