"""OpenMoE's layers. The passes around them (masks, positions, the cache and the losses) are Mixtral's."""

from typing import Any

from torch import Tensor, nn
from transformers import MixtralForCausalLM, MixtralModel, PreTrainedModel, initialization
from transformers.modeling_layers import GenericForSequenceClassification, GradientCheckpointingLayer
from transformers.models.mixtral.modeling_mixtral import (
    MixtralAttention,
    MixtralPreTrainedModel,
    MixtralRMSNorm,
    MixtralRotaryEmbedding,
)
from transformers.utils.output_capturing import OutputRecorder

from kfp_rlhf.trainer.models.openmoe.config import OpenMoeConfig
from kfp_rlhf.trainer.models.openmoe.feedforward import OpenMoeExperts, OpenMoeMLP, OpenMoeRouter, OpenMoeSparseMoeBlock


class OpenMoeAttention(MixtralAttention):
    def __init__(self, config: OpenMoeConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.scaling = 1.0  # As in T5, the scores are not divided by the root of a head's width.


class OpenMoeDecoderLayer(GradientCheckpointingLayer):
    """Attention, then an MLP. In a layer with experts, they come between the two."""

    def __init__(self, config: OpenMoeConfig, layer_idx: int) -> None:
        super().__init__()
        self.has_experts = config.has_experts(layer_idx)
        self.input_layernorm = _norm(config)
        self.self_attn = OpenMoeAttention(config, layer_idx)
        self.post_attention_layernorm = _norm(config)
        self.mlp = OpenMoeSparseMoeBlock(config) if self.has_experts else OpenMoeMLP(config)
        if self.has_experts:
            self.pre_extra_mlp_layernorm = _norm(config)
            self.extra_mlp = OpenMoeMLP(config)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        attended, _ = self.self_attn(self.input_layernorm(hidden_states), attention_mask=attention_mask, **options)
        hidden_states = hidden_states + attended
        output: Tensor = hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))
        if self.has_experts:
            output = output + self.extra_mlp(self.pre_extra_mlp_layernorm(output))
        return output


class OpenMoePreTrainedModel(MixtralPreTrainedModel):
    config: OpenMoeConfig
    _no_split_modules = ["OpenMoeDecoderLayer"]
    _can_record_outputs = {
        "router_logits": OutputRecorder(OpenMoeRouter, index=0),
        "hidden_states": OpenMoeDecoderLayer,
        "attentions": OpenMoeAttention,
    }

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Transformers would look for the experts in this file's text, and fall back to a loop."""
        return True

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, OpenMoeExperts | OpenMoeRouter):
            for weight in module.parameters():
                initialization.normal_(weight, std=self.config.initializer_range)


class OpenMoeModel(OpenMoePreTrainedModel, MixtralModel):
    def __init__(self, config: OpenMoeConfig) -> None:
        PreTrainedModel.__init__(self, config)  # Mixtral's would build its own layers.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(OpenMoeDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = _norm(config)
        self.rotary_emb = MixtralRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()


class OpenMoeForCausalLM(OpenMoePreTrainedModel, MixtralForCausalLM):
    def __init__(self, config: OpenMoeConfig) -> None:
        PreTrainedModel.__init__(self, config)
        self.model = OpenMoeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        # For the losses in Mixtral's `forward`.
        self.vocab_size, self.router_aux_loss_coef = config.vocab_size, config.router_aux_loss_coef
        self.num_experts, self.num_experts_per_tok = config.num_local_experts, config.num_experts_per_tok
        self.post_init()


class OpenMoeForSequenceClassification(GenericForSequenceClassification, OpenMoePreTrainedModel):
    pass


def _norm(config: OpenMoeConfig) -> MixtralRMSNorm:
    return MixtralRMSNorm(config.hidden_size, config.rms_norm_eps)
