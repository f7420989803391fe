"""Attention that stays inside a segment, plugged into transformers' own models through their attention interface."""

import functools
import heapq
import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedConfig

from kfp_rlhf.trainer.data.batch import Segment, to_device
from kfp_rlhf.trainer.models.eager_attention import AttentionOptions, eager_attention, with_sinks

# The kernel takes fewer key heads than query heads in every release. The later ones must be told of them.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
PACKED = "kfp_rlhf_packed"

# Architectures that mix tokens only in causal attention, take positions from `position_ids`, and whose logits are
# their head's output, scaled or capped. A test holds each to transformers' own forward pass.
PACKED_MODEL_TYPES = frozenset(
    {"gemma3_text", "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmoe", "opt", "phi3"}
    | {"openmoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
    | {"cohere2", "exaone4", "gemma2", "gemma4_text", "gpt_oss", "granitemoe_swa", "mellum", "ministral", "olmo3"}
    | {"smollm3", "starcoder2"}
)
_PACKED_WITH_TOWERS = ("gemma3", "gemma4")  # On text alone, each is its text model.
MOST_FLASH_WIDTH = 256  # Of a head.
_EAGER_QUERIES = 256  # Their scores are in memory at once.
# oneDNN compiles kernels for each shape, and caches few. The backward pass keeps every score of a plain product.
_MOST_PRODUCT_SHAPES, _MOST_PRODUCT_KEYS = 8, 768
_LEAST_PRODUCT_SCORES = 64 * 64  # Fewer gain nothing, so a short sequence has one kernel whatever shares its pass.

# (layer, query [B, H, T, D], key and value [B, Hkv, T, D], options) -> [B, H, T, D]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def attention_options(config: PreTrainedConfig) -> dict[str, Any]:
    """What `from_pretrained` needs to give this architecture packed attention, if it can take it."""
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) not in (None, False, "vision"):
        return {}
    if config.model_type in _PACKED_WITH_TOWERS:
        return {"attn_implementation": {"text_config": PACKED}}
    return {"attn_implementation": PACKED} if config.model_type in PACKED_MODEL_TYPES else {}


def is_packed(config: PreTrainedConfig) -> bool:
    """Whether the model was loaded with packed attention."""
    return bool(config.get_text_config()._attn_implementation == PACKED)


def for_fused_kernel(*tensors: Tensor) -> list[Tensor]:
    """A CPU's fused kernel is faster in fp32."""
    return [each.float() if each.is_cpu else each for each in tensors]


class Bounds(NamedTuple):
    """Where S sequences lie among the queries and among the keys."""

    queries: Tensor  # [S + 1], int32
    keys: Tensor  # [S + 1], int32
    most_queries: int
    most_keys: int


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, scale: float | None, reach: tuple[int, int]
) -> Tensor:
    """[Tq, H, D], [Tk, Hkv, D], [Tk, Hkv, D] -> [Tq, H, D]

    `reach` is how many keys a query sees before and after its own, where -1 is all. A sequence's last query is aligned
    with its last key.
    """
    options: dict[str, Any] = {"scale": scale, "window_size": reach, **_GROUPED}
    output: Tensor = varlen_attn(query, key, value, *bounds, **options)  # type: ignore[assignment]
    return output


def flash_attention_with_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Each query sees all its sequence's keys. The logsumexp has no gradient. -> [Tq, H, D], [Tq, H]"""
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, -1), **_GROUPED}
    output, logsumexp = varlen_attn(query, key, value, *bounds, return_aux=AuxRequest(lse=True), **options)
    return output, logsumexp.T  # The kernel puts the heads first.


class SegmentAttention:
    """Causal attention for a packed batch. A segment sees itself and those that it continues, and nothing else."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.lengths, self.contexts = [segment.length for segment in segments], _visible_segments(segments)
        self.mask = functools.cache(_mask)  # All layers share a mask, and so does what they keep for the backward pass.
        keys = [sum(self.lengths[index] for index in context) for context in self.contexts]
        scores = [length * count for length, count in zip(self.lengths, keys, strict=True)]
        fitting = (
            n for n, count in enumerate(keys) if count <= _MOST_PRODUCT_KEYS and scores[n] >= _LEAST_PRODUCT_SCORES
        )
        self.by_products = set(heapq.nlargest(_MOST_PRODUCT_SHAPES, fitting, key=scores.__getitem__))

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if query.is_cuda:  # With fewer key heads, a GPU would take the kernel that keeps every score.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        queries, keys, values = (tensor.split(self.lengths, dim=2) for tensor in (query, key, value))
        outputs = []
        for context, q, k, v in zip(self.contexts, queries, keys, values, strict=True):
            if len(context) > 1:
                k, v = (torch.cat([parts[index] for index in context], dim=2) for parts in (keys, values))
            if not options.is_plain:
                output = self._eager(q, k, v, options)
            elif q.is_cpu and v.dtype == torch.bfloat16 and context[-1] in self.by_products:
                mask = self.mask(q.shape[2], k.shape[2], options.window, v.dtype, q.device)
                output = _products(q.bfloat16(), k.bfloat16(), v, mask, options.scale)
            else:
                output = self._fused(q, k, v, options.scale, options.window)
            outputs.append(output.transpose(1, 2).to(value.dtype))
        return torch.cat(outputs, dim=1).transpose(1, 2)  # Laid out token by token, as the next layer reads it.

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        q, k, v = for_fused_kernel(q, k, v)
        is_causal = q.shape[2] == k.shape[2] and (window is None or window >= k.shape[2])
        visible = None if is_causal else self.mask(q.shape[2], k.shape[2], window, q.dtype, q.device)
        return F.scaled_dot_product_attention(q, k, v, visible, is_causal=is_causal, scale=scale, enable_gqa=True)

    def _eager(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Takes a few queries at a time, and recomputes their scores in the backward pass, so none are kept."""
        outputs, stop = [], k.shape[2] - q.shape[2]
        for queries in q.split(_EAGER_QUERIES, dim=2):
            start = max(0, stop + 1 - options.window) if options.window else 0
            stop += queries.shape[2]
            seen = k[:, :, start:stop], v[:, :, start:stop]
            outputs.append(checkpoint(_eager_chunk, queries, *seen, options, use_reentrant=False))
        return torch.cat(outputs, dim=2)


def _eager_chunk(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    q, k, v = for_fused_kernel(query.unflatten(1, (key.shape[1], -1)), key[:, :, None], value[:, :, None])
    mask = _mask(query.shape[2], key.shape[2], options.window, torch.float32, query.device)
    output, logsumexp = (each.flatten(1, 2) for each in eager_attention(q, k, v, mask, options))
    return with_sinks(output, logsumexp, None if options.sinks is None else options.sinks[:, None])


def _products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attention as plain products, which in bf16 a CPU does faster than its fused kernel. -> [1, H, T, D]

    A score of 30 has steps of 0.125 in bf16. So each row is shifted to put its highest near 0 while the product is
    still in the fp32 accumulator.
    """
    _, heads, length, width = query.shape
    queries, keys, alpha = query.reshape(key.shape[1], -1, width), key[0].mT, scale or width**-0.5
    scores = torch.bmm(queries.detach(), keys.detach())
    by_head = scores.view(heads, length, -1)
    torch.sub(mask, by_head.add_(mask).amax(-1, keepdim=True), alpha=alpha, out=by_head)
    return torch.bmm(scores.baddbmm_(queries, keys, alpha=alpha).softmax(-1), value[0]).view(query.shape)


class VarlenAttention:
    """`SegmentAttention` with no cap or sinks, in one call of FlashAttention. It holds only tensors and sizes, so it
    can be compiled."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        contexts = [[segments[index] for index in context] for context in _visible_segments(segments)]
        sizes = [segment.length for segment in segments], [sum(part.length for part in context) for context in contexts]
        queries, keys = (to_device(np.array([0, *accumulate(each)], np.int32), device) for each in sizes)
        # The longest sequence only sizes the kernel's grid. The compiler would make a program of its own for a 1.
        self.bounds = Bounds(queries, keys, max(*sizes[0], 2), max(*sizes[1], 2))
        self.seen: Tensor | None = None  # [K], the keys of each segment in turn, where some segments share keys
        if sizes[0] != sizes[1]:
            parts = [np.arange(part.start, part.start + part.length) for context in contexts for part in context]
            self.seen = to_device(np.concatenate(parts), device)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        if self.seen is not None:
            k, v = k.index_select(0, self.seen), v.index_select(0, self.seen)
        reach = (-1 if options.window is None else options.window - 1, 0)
        return flash_attention(q, k, v, self.bounds, options.scale, reach).transpose(0, 1)[None]


def _visible_segments(segments: Sequence[Segment]) -> list[list[int]]:
    """For each segment, those that it sees, in order."""
    contexts: list[list[int]] = []
    for index, segment in enumerate(segments):
        contexts.append([*(() if segment.prefix is None else contexts[segment.prefix]), index])
    return contexts


def _mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What to add to the scores, where the last query is aligned with the last key. -> [queries, keys]"""
    hidden = torch.full((queries, keys), -torch.inf, dtype=dtype, device=device)
    later = hidden.triu(keys - queries + 1)
    return later if window is None else later + hidden.tril(keys - queries - window)


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The caller of the model passes `attend`, and transformers hands it down to every layer."""
    # Qwen2-MoE's layers do not pass their window. EXAONE's have one even where they pass none.
    window = others.get("sliding_window", getattr(layer, "sliding_window", None)) or None
    call = _call if isinstance(attend, VarlenAttention) else _call_outside_the_compiler
    return call(attend, layer, query, key, value, AttentionOptions(scaling, window, softcap, s_aux)), None


def _call(
    attend: Attend, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    if not query.is_cpu:  # The values have the type that is computed in. On a CPU each kernel has a type of its own.
        query, key = query.to(value.dtype), key.to(value.dtype)
    with torch.autocast(query.device.type, enabled=False):
        output = attend(layer, query, key, value, options)
    return output.transpose(1, 2).to(value.dtype, memory_format=torch.contiguous_format)


# The other kinds loop over segments or look up a layer's cache, which would need a new program for every pass.
_call_outside_the_compiler = torch.compiler.disable(_call)

AttentionInterface.register(PACKED, _attention)
