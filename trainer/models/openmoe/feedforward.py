"""OpenMoE's feed-forward blocks. The router and the experts are called as Mixtral's are."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import use_experts_implementation

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.openmoe.config import OpenMoeConfig

_MIN_CAPACITY = 4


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


def within_capacity(experts: Tensor, num_experts: int, factor: float) -> Tensor:
    """Which choices their experts have room for. [T, k] -> [T, k]

    An expert queues all first choices in the tokens' order, then all second choices, and serves the head of its queue.
    This is the original's rule. It makes a token's logits depend on the rest of its batch, so it is off by default.
    """
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise InputError(
            "With a capacity_factor, which tokens are dropped depends on how a batch is shared out, so it works in one "
            "process only. Leave it unset, or use one process."
        )
    capacity = math.floor(factor * experts.numel() / num_experts)
    capacity = max(capacity + capacity % 2, _MIN_CAPACITY)
    queued = experts.T.reshape(-1, 1)  # [k T, 1]
    places = F.one_hot(queued[:, 0], num_experts).cumsum(0).gather(1, queued)  # From 1.
    return (places <= capacity).view(experts.T.shape).T
