"""Model folders with random weights, which are as fast as trained ones and need no download."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    OPTConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from kfp_rlhf.trainer.config import templates
from kfp_rlhf.trainer.config.bench import OPT_SIZES, BenchSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.export import write_weights
from kfp_rlhf.trainer.models.skeleton import config_of, skeleton
from kfp_rlhf.trainer.models.source import ModelSource

END = 0  # The token that would end a reply.


def write_models(settings: BenchSettings, folder: Path) -> None:
    policy = shape(settings.model, "model")
    scorer = shape(settings.critic_model or settings.model, "critic_model")
    scorer.vocab_size = policy.vocab_size
    for config in (policy, scorer):
        most = getattr(config, "max_position_embeddings", math.inf)
        if settings.prompt_length + settings.max_new_tokens >= most:
            raise InputError(f"prompt_length plus max_new_tokens must be below the {most} tokens that the model takes.")
    torch.manual_seed(0)
    write_random(AutoModelForCausalLM, policy, folder / "policy")
    write_random(AutoModelForSequenceClassification, scorer, folder / "scorer")


def shape(name: str, setting: str) -> PreTrainedConfig:
    if name not in OPT_SIZES and re.fullmatch(r"[\d.]+[mb]", name.lower()):
        raise InputError(f"There is no size {name} for {setting}. The sizes are {', '.join(OPT_SIZES)}.")
    if name not in OPT_SIZES:
        return config_of(ModelSource.find(name, setting))
    width, mlp, layers, heads = OPT_SIZES[name]
    return OPTConfig(hidden_size=width, ffn_dim=mlp, num_hidden_layers=layers, num_attention_heads=heads)


def write_random(auto_class: Any, config: PreTrainedConfig, folder: Path) -> None:
    """Writes one tensor at a time, so that the model may be larger than the memory. Token 7's text is `<7>`."""
    config.update({"bos_token_id": None, "eos_token_id": END, "pad_token_id": None, "num_labels": 1})
    model = skeleton(auto_class, config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)

    shapes = {name: weight.bfloat16() for name, weight in model.named_parameters()}
    write_weights(shapes, ((name, _random(name, like.shape)) for name, like in shapes.items()), model, folder)

    words = Tokenizer(models.WordLevel({f"<{id_}>": id_ for id_ in range(config.vocab_size)}))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"<\d+>"), "removed", invert=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"<{END}>", chat_template=templates.PLAIN)
    tokenizer.save_pretrained(folder)


def _random(name: str, size: torch.Size) -> torch.Tensor:
    if len(size) == 1:
        return torch.full(size, float(name.endswith("weight")), dtype=torch.bfloat16)  # A norm's gain, or a bias.
    return torch.empty(size, dtype=torch.bfloat16).uniform_(-1, 1).div_(math.sqrt(max(size[-2:])))
