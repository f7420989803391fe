"""Attention that writes its scores out, for the soft cap and the sinks that torch's fused kernels lack."""

from typing import NamedTuple

from torch import Tensor


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None  # A tanh keeps the scores within plus or minus this.
    sinks: Tensor | None = None  # [H], one more score in each head's softmax, whose value is zero

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


def eager_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """The output without the sinks, and the scores' logsumexp. [..., Q, D], [..., K, D] -> [..., Q, D], [..., Q]"""
    scores = (queries * (options.scale or queries.shape[-1] ** -0.5) @ keys.mT).float()
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def with_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor:
    """Leaves each sink its share of the softmax. `sinks` is laid out to go with `logsumexp`."""
    return output if sinks is None else output * (logsumexp - sinks).sigmoid()[..., None].to(output.dtype)
