"""OpenMoE's configuration, and its three sizes."""

import math
from typing import Any, Self

from huggingface_hub.dataclasses import strict
from transformers import MixtralConfig

SIZE_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_experts", "moe_layer_interval"),
)
_SIZES = {
    "test": (64, 96, 4, 4, 24, 8, 2),
    "base": (768, 2048, 12, 12, 64, 16, 4),
    "8b": (2048, 8192, 24, 24, 128, 32, 6),
}


@strict
class OpenMoeConfig(MixtralConfig):
    """Mixtral's fields, of which `hidden_act` and `router_jitter_noise` are not read. The defaults are `base`."""

    model_type = "openmoe"
    default_theta = 10000.0

    vocab_size: int = 256384
    hidden_size: int = 768
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_key_value_heads: int | None = None
    num_local_experts: int = 16
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    router_aux_loss_coef: float = 0.01
    # The start token is the tokenizer's pad token. If it were named as that here, `generate` would mask it out.
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 1

    moe_layer_interval: int = 4
    capacity_factor: float | int | None = None  # With none, no token is dropped.

    @classmethod
    def of_size(cls, size: str, **values: Any) -> Self:
        """`test`, `base` or `8b`."""
        return cls(**dict(zip(SIZE_FIELDS, _SIZES[size], strict=True)) | values)

    def has_experts(self, layer: int) -> bool:
        return (layer + 1) % self.moe_layer_interval == 0

    def validate_experts(self) -> None:
        """`strict` runs every method whose name starts like this one's."""
        if not 1 <= self.moe_layer_interval <= self.num_hidden_layers:
            raise ValueError(f"moe_layer_interval must be from 1 to the {self.num_hidden_layers} layers")
        if not 1 <= self.num_experts_per_tok <= self.num_local_experts:
            raise ValueError(f"num_experts_per_tok must be from 1 to the {self.num_local_experts} experts")
        if self.capacity_factor is not None and not 0 < self.capacity_factor < math.inf:
            raise ValueError("capacity_factor must be above 0, or null")
