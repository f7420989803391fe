"""Writing a model as a plain Hugging Face folder."""

from collections.abc import Sequence
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from kfp_rlhf.trainer.errors import RlhfError


def export(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Weights stay in fp32: a short run's updates are smaller than bf16 can hold."""
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise RlhfError(f"Training left {name} not finite, so no model was published. Lower lr.")
    model.save_pretrained(folder, max_shard_size="5GB")
    tokenizer.save_pretrained(folder)


def stop_at(model: PreTrainedModel, stop_ids: Sequence[int]) -> None:
    """Have transformers' `generate` stop where training taught the model to."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # Published models have contradictory sampling options, which transformers refuses to save.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = list(stop_ids)
