"""Multimodal models. Their text model trains, and their other towers are carried along unchanged."""

import inspect
from typing import Any

from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)


def language_class(config: PreTrainedConfig) -> Any:
    """The Auto class that loads all of a language model. `AutoModelForCausalLM` drops some models' towers."""
    text = config.get_text_config()
    has_decoder = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or text.model_type.endswith("_text")
    if text is config or config.is_encoder_decoder or not has_decoder or "AutoModelForCausalLM" in _own_code(config):
        return AutoModelForCausalLM
    whole, causal = (
        mapping.get(type(config), None)
        for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING)
    )
    takes_text_alone = whole and list(inspect.signature(whole.forward).parameters)[1] == "input_ids"
    saved_as_causal = causal and causal.__name__ in (config.architectures or ())
    return AutoModelForImageTextToText if takes_text_alone and not saved_as_causal else AutoModelForCausalLM


def is_causal(config: PreTrainedConfig) -> bool:
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return False  # It sees ahead.
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or language_class(config) is not AutoModelForCausalLM
    return is_known or "AutoModelForCausalLM" in _own_code(config)


def text_body(model: PreTrainedModel) -> PreTrainedModel:
    """The part of a model that turns token ids into hidden states."""
    text = type(model.config.get_text_config())
    parts = (part for part in model.base_model.modules() if isinstance(part, PreTrainedModel))
    # Llama 4 is its own base model, with the head, so a part that can generate is passed over.
    bodies = (part for part in parts if type(part.config) is text and not part.can_generate())
    body: PreTrainedModel = next(bodies, model.base_model)
    return body


def tower_weights(model: PreTrainedModel) -> set[Tensor]:
    """The weights that text never reaches: those of the vision and audio towers, and of their projectors."""
    body = text_body(model)
    if body is model.base_model:
        return set()
    head = model.get_output_embeddings()
    return {*model.base_model.parameters()} - {*body.parameters(), *(head.parameters() if head else ())}


def _own_code(config: PreTrainedConfig) -> Any:
    return getattr(config, "auto_map", ())
