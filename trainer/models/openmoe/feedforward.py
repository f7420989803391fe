"""OpenMoE's feed-forward blocks. The router and the experts are called as Mixtral's are."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import use_experts_implementation

from kfp_rlhf.trainer.models.openmoe.capacity import within_capacity
from kfp_rlhf.trainer.models.openmoe.config import OpenMoeConfig


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    """Three factors, where SwiGLU has two. [..., 2F] and [..., F] -> [..., F]"""
    linear, activated = gate.chunk(2, dim=-1)
    return linear * F.silu(activated) * up


class OpenMoeMLP(nn.Module):
    def __init__(self, config: OpenMoeConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        output: Tensor = self.down_proj(_gated(self.gate_proj(hidden_states), self.up_proj(hidden_states)))
        return output


@use_experts_implementation
class OpenMoeExperts(nn.Module):
    def __init__(self, config: OpenMoeConfig) -> None:
        super().__init__()
        self.num_experts = config.num_local_experts
        self.gate_up_proj = nn.Parameter(
            torch.empty(self.num_experts, 3 * config.intermediate_size, config.hidden_size)
        )
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, config.hidden_size, config.intermediate_size))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For `eager` only: by default transformers runs grouped products. [T, d], [T, k], [T, k] -> [T, d]"""
        output = torch.zeros_like(hidden_states)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            tokens, choices = torch.where(top_k_index == expert)
            answers = F.linear(self._apply_gate(F.linear(hidden_states[tokens], gate_up)), down)
            output.index_add_(0, tokens, (answers * top_k_weights[tokens, choices, None]).to(output.dtype))
        return output

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        """What transformers' implementations call between their two products. [N, 3F] -> [N, F]"""
        return _gated(*gate_up.tensor_split([2 * gate_up.shape[-1] // 3], dim=-1))


class OpenMoeRouter(nn.Module):
    def __init__(self, config: OpenMoeConfig) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_tok
        self.num_experts = config.num_local_experts
        self.capacity_factor = config.capacity_factor
        self.weight = nn.Parameter(torch.empty(self.num_experts, config.hidden_size))

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[T, d] -> logits [T, E], weights [T, k], experts [T, k]. A token's weights do not sum to 1."""
        logits = F.linear(hidden_states, self.weight)
        # Half precision makes ties, which go to the lowest index. `topk` promises no order among them.
        ranked = logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
        weights, experts = (tensor[:, : self.top_k].contiguous() for tensor in ranked)
        if self.capacity_factor is not None:
            weights = weights * within_capacity(experts, self.num_experts, self.capacity_factor)
        return logits, weights.to(hidden_states.dtype), experts


class OpenMoeSparseMoeBlock(nn.Module):
    def __init__(self, config: OpenMoeConfig) -> None:
        super().__init__()
        self.gate = OpenMoeRouter(config)
        self.experts = OpenMoeExperts(config)

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        _, weights, experts = self.gate(tokens)
        output: Tensor = self.experts(tokens, experts, weights)
        return output.view_as(hidden_states)


def limit_capacity(model: nn.Module, factor: float) -> None:
    """Drop tokens from now on. The config is left alone, so that an export drops none."""
    for module in model.modules():
        if isinstance(module, OpenMoeRouter):
            module.capacity_factor = factor
