"""Mixtures of experts: telling one, and turning a dense model into one ("sparse upcycling")."""

import dataclasses
import re
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from kfp_rlhf.trainer.config import MIXTURES, UPCYCLED
from kfp_rlhf.trainer.config.mixtures import UPCYCLED_EXPERTS
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.attention import PACKED, attention_options
from kfp_rlhf.trainer.models.grouped import experts_options

_MLP = re.compile(r"(.*\.mlp)\.gate_proj\.weight")
_SHARED_WIDTH = 16


class Routing(NamedTuple):
    num_experts: int
    top_k: int


def plan_routing(config: PreTrainedConfig, num_experts: int | None, top_k: int | None) -> Routing:
    """Check the settings against the model, before its weights load."""
    if config.model_type in MIXTURES:
        own = Routing(getattr(config, "num_local_experts", None) or config.num_experts, config.num_experts_per_tok)
        for name, asked, has in zip(Routing._fields, (num_experts, top_k), own, strict=True):
            if asked not in (None, has):
                raise InputError(f"The model is a mixture of experts with {name} {has}, not {asked}. Leave it unset.")
        return own
    has_biases = config.model_type == "llama" and (config.attention_bias or config.mlp_bias)
    if config.model_type not in UPCYCLED or has_biases:
        raise InputError(
            f"A {config.model_type} model{' with biases' if has_biases else ''} cannot become a mixture of experts. "
            f"The moe stage takes {', '.join(MIXTURES)}, or a dense {', '.join(UPCYCLED)}."
        )
    if config.model_type == "qwen3" and len(set(config.layer_types)) > 1:
        raise InputError(
            "A qwen3 model with a sliding window in only some layers cannot become a mixture of experts: transformers' "
            "qwen3_moe has one in all layers or in none, so the logits would change. Leave the moe stage out."
        )
    routing = Routing(num_experts or UPCYCLED_EXPERTS, top_k or 2)
    if routing.top_k > routing.num_experts:
        raise InputError(f"top_k ({routing.top_k}) is more than num_experts ({routing.num_experts}). Lower it.")
    if routing.top_k == 1:
        log.info("With top_k 1, a token's one weight is always 1, so the new routers learn only to balance the load.")
    return routing


def upcycle(dense: PreTrainedModel, routing: Routing) -> PreTrainedModel:
    """Copy each MLP into every expert. A token's weights over its experts sum to 1, so the logits do not change."""
    config = mixture_config(dense.config, routing)
    weights, width = dense.state_dict(), config.hidden_size
    for mlp in [match[1] for match in map(_MLP.fullmatch, list(weights)) if match]:
        gate, up, down = (weights.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up", "down"))
        # These are views until a strategy places them, so a rank copies only the experts that it holds.
        weights[f"{mlp}.experts.gate_up_proj"] = torch.cat([gate, up]).expand(routing.num_experts, -1, -1)
        weights[f"{mlp}.experts.down_proj"] = down.expand(routing.num_experts, -1, -1)
        # A random router sends the copies different tokens, which is what sets them apart.
        weights[f"{mlp}.gate.weight"] = 0.02 * torch.randn(routing.num_experts, width)
        if config.model_type == "qwen2_moe":  # It must have a shared expert. A narrow one starts out adding nothing.
            weights[f"{mlp}.shared_expert.gate_proj.weight"] = 0.02 * torch.randn(_SHARED_WIDTH, width)
            weights[f"{mlp}.shared_expert.up_proj.weight"] = 0.02 * torch.randn(_SHARED_WIDTH, width)
            weights[f"{mlp}.shared_expert.down_proj.weight"] = torch.zeros(width, _SHARED_WIDTH)
            weights[f"{mlp}.shared_expert_gate.weight"] = torch.zeros(1, width)
    mixture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=dense.dtype,
        use_kernels=False,
        **(attention_options(config) if dense.config._attn_implementation == PACKED else {}),
        **experts_options(config),
    )
    mixture.generation_config = dense.generation_config
    mixture.get_input_embeddings().padding_idx = None
    return mixture


def mixture_config(dense: PreTrainedConfig, routing: Routing) -> PreTrainedConfig:
    model_type = UPCYCLED[dense.model_type]
    # A config.json may hold keys that the dense model ignores and the mixture would obey, such as a sliding window.
    foreign = _settings_of(CONFIG_MAPPING[model_type]) - _settings_of(type(dense))
    foreign |= {"model_type", "architectures", "transformers_version", *({"layer_types"} - _settings_of(type(dense)))}
    values: dict[str, Any] = {
        name: value for name, value in dense.to_dict().items() if name not in foreign and not name.startswith("_")
    }
    if dense.model_type == "qwen3":  # Its layers go by their types, and the mixture's by this switch alone.
        values["use_sliding_window"] = "sliding_attention" in dense.layer_types
    values["num_experts_per_tok"] = routing.top_k
    if model_type == "mixtral":
        values["num_local_experts"] = routing.num_experts
    else:
        values |= {"num_experts": routing.num_experts, "moe_intermediate_size": dense.intermediate_size}
        values["norm_topk_prob"] = True
    if model_type == "qwen2_moe":
        values["shared_expert_intermediate_size"] = _SHARED_WIDTH
    return CONFIG_MAPPING[model_type](**values)


def _settings_of(config_class: Any) -> set[str]:
    return {*(field.name for field in dataclasses.fields(config_class)), *config_class.attribute_map}
