"""Turning a dense model into a mixture of experts with the same logits ("sparse upcycling")."""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kfp_rlhf.trainer.models.attention import attention_options, is_packed
from kfp_rlhf.trainer.models.experts import Routing, mixture_config, mlps_in, skeleton_of, stacks_in
from kfp_rlhf.trainer.models.grouped import experts_options
from kfp_rlhf.trainer.models.routers import prepare_routers

_STARTS_AT_ZERO = re.compile(r"\.shared_\w+\.(down_proj|output_linear)\.weight$|\.shared_expert_gate\.|bias$")
_NO_SINK = -1e4  # An attention sink with this logit takes nothing.
_SHRINK = 2**-5  # A power of two rounds nothing.


def upcycle(dense: PreTrainedModel, routing: Routing) -> PreTrainedModel:
    """Copy each MLP into every expert. A token's weights over its experts sum to 1, so the logits do not change."""
    config = mixture_config(dense.config, routing)
    empty, weights = skeleton_of(config), dense.state_dict()
    shapes = {name: tensor.shape for name, tensor in empty.state_dict().items()}
    names = {weight: name for model in (dense, empty) for name, weight in model.named_parameters()}
    for mlp, experts in zip(mlps_in(dense), stacks_in(empty), strict=True):
        *ups, down = (weights.pop(names[layer.weight]) for layer in mlp)
        up_name, down_name = (names[stack] for stack in experts.parameters())
        # All layers' experts have one width. A narrower MLP's units are repeated, and the repeats add nothing yet.
        width = shapes[down_name][-1]
        up = torch.cat([each for each in ups for _ in range(width // down.shape[1])])
        down = F.pad(down, (0, width - down.shape[1])) if width > down.shape[1] else down
        # These are views until a strategy places them, so a rank copies only the experts that it holds.
        weights |= {up_name: up.expand(shapes[up_name]), down_name: down.expand(shapes[down_name])}
    for fused in [name for name in weights if name.endswith(".qkv_proj.weight") and name not in shapes]:
        parts = [fused.replace("qkv", each) for each in "qkv"]
        weights.update(zip(parts, weights.pop(fused).split([shapes[part][0] for part in parts]), strict=True))
    norms = _gemma_4_norms(weights, text) if (text := config.get_text_config()).model_type == "gemma4_text" else {}
    weights |= norms
    weights |= {name: _new(name, shape) for name, shape in shapes.items() if name not in weights}

    mixture = type(empty).from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=dense.dtype,
        use_kernels=False,
        **(attention_options(config) if is_packed(dense.config) else {}),
        **experts_options(config),
    )
    for name in (name for name in norms if "layernorm" in name):  # Half precision would round their factors away.
        mixture.get_parameter(name).data = norms[name]
    mixture._weight_conversions = None  # So the export has the names of published mixtures, which servers read.
    mixture.generation_config = dense.generation_config
    mixture.get_input_embeddings().padding_idx = None
    prepare_routers(mixture)
    return mixture


def _new(name: str, shape: torch.Size) -> Tensor:
    """A random router sets the copies apart, by sending them different tokens. A shared expert adds nothing yet."""
    if name.endswith(".sinks"):
        return torch.full(shape, _NO_SINK)
    return torch.zeros(shape) if _STARTS_AT_ZERO.search(name) else 0.02 * torch.randn(shape)


def _gemma_4_norms(weights: dict[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
    """A Gemma 4 mixture computes norm(norm_1(mlp) + norm_2(experts)), where the dense model has norm(mlp).

    norm_1's weight starts at zero. If the experts' output y is shrunk by c, and norm_2's weight w has c² (w² + eps) =
    eps, the other two give y / sqrt(mean(y²) + eps) times sqrt(1 - c²). The outer norm's weight undoes that factor.
    """
    values: dict[str, Tensor] = {}
    width, w = config.hidden_size, math.sqrt(config.rms_norm_eps * (_SHRINK**-2 - 1))
    for layer in [name.removesuffix(".experts.down_proj") for name in weights if name.endswith(".experts.down_proj")]:
        before, after = f"{layer}.pre_feedforward_layernorm", f"{layer}.post_feedforward_layernorm"
        values |= {
            f"{layer}.router.scale": torch.ones(width),
            f"{layer}.router.per_expert_scale": torch.full([config.num_experts], _SHRINK),
            f"{before}_2.weight": weights[f"{before}.weight"].clone(),
            f"{after}_1.weight": torch.zeros(width),
            f"{after}_2.weight": torch.full([width], w),
            f"{after}.weight": weights[f"{after}.weight"].float() / math.sqrt(1 - _SHRINK**2),
        }
    return values
