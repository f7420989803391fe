"""Attention that stays inside a segment, plugged into transformers' own models through their attention interface."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, PreTrainedConfig

from kfp_rlhf.trainer.data.batch import Segment

PACKED = "kfp_rlhf_packed"

# Architectures that mix tokens only in plain causal attention, take positions from `position_ids`, and whose logits
# are their head's output over `logits_scaling`. A test holds each to transformers' own forward pass.
PACKED_MODEL_TYPES = frozenset(
    {"gpt2", "gpt_neox", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmoe", "opt", "phi3"}
    | {"openmoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
)

# (layer, query [B, H, T, D], key and value [B, Hkv, T, D], scale) -> [B, H, T, D]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None], Tensor]


def attention_options(config: PreTrainedConfig) -> dict[str, str]:
    """What `from_pretrained` needs to give this architecture packed attention, if it can take it."""
    packs = config.model_type in PACKED_MODEL_TYPES and not getattr(config, "sliding_window", None)
    return {"attn_implementation": PACKED} if packs else {}


def within(segments: Sequence[Segment]) -> Attend:
    """Causal attention for a packed batch. A segment sees itself and those that it continues, and nothing else."""
    one_by_one, all_at_once = _one_by_one(segments), _all_at_once(segments)

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return (all_at_once if _has_flash_attention(query) else one_by_one)(layer, query, key, value, scale)

    return attend


def _lines(segments: Sequence[Segment]) -> list[list[int]]:
    """For each segment, those that it sees, in order."""
    lines: list[list[int]] = []
    for index, segment in enumerate(segments):
        lines.append([*(() if segment.prefix is None else lines[segment.prefix]), index])
    return lines


def _one_by_one(segments: Sequence[Segment]) -> Attend:
    lengths, lines = [segment.length for segment in segments], _lines(segments)

    @functools.cache  # All layers share it, and so does what they keep for the backward pass.
    def mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.full((queries, keys), -torch.inf, dtype=dtype, device=device).triu(keys - queries + 1)

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        queries, keys, values = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
        outputs = []
        for line, q, k, v in zip(lines, queries, keys, values, strict=True):
            visible = None
            if len(line) > 1:
                k, v = (torch.cat([parts[index] for index in line], dim=2) for parts in (keys, values))
                visible = mask(q.shape[2], k.shape[2], q.dtype, q.device)
            output = F.scaled_dot_product_attention(
                q, k, v, visible, is_causal=visible is None, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1).transpose(1, 2)  # Laid out token by token, as the next layer reads it.

    return attend


def _all_at_once(segments: Sequence[Segment]) -> Attend:
    """FlashAttention's variable-length kernel. Where keys outnumber queries, its causal mask aligns their ends."""

    @functools.cache
    def plan(device: torch.device) -> tuple[Tensor, Tensor, Tensor, int, int]:
        seen = [[token for index in line for token in segments[index].indices] for line in _lines(segments)]
        sizes = [segment.length for segment in segments], [len(indices) for indices in seen]
        queries, keys = (torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in sizes)
        return torch.tensor([*chain(*seen)], device=device), queries, keys, max(sizes[0]), max(sizes[1])

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        seen, *bounds = plan(query.device)
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        if len(seen) > len(k):
            k, v = k[seen], v[seen]
        output: Any = varlen_attn(q, k, v, *bounds, scale=scale, window_size=(-1, 0), enable_gqa=True)  # type: ignore[arg-type]
        heads: Tensor = output.transpose(0, 1)
        return heads[None]

    return attend


def _has_flash_attention(query: Tensor) -> bool:
    takes_it = query.is_cuda and query.itemsize == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return takes_it and torch.cuda.get_device_capability(query.device) >= (8, 0)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # Its shapes differ in every pass.
def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The caller of the model passes `attend`, and transformers hands it down to every layer."""
    # A CPU's attention kernels are faster in fp32. Elsewhere the values have the type that is computed in.
    dtype = torch.float32 if query.is_cpu else value.dtype
    with torch.autocast(query.device.type, enabled=False):
        output = attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), scaling)
    return output.transpose(1, 2).to(value.dtype, memory_format=torch.contiguous_format), None


AttentionInterface.register(PACKED, _attention)
