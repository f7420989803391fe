"""LongRoPE rotates a sequence by other frequencies once it is longer than the model's original context.

Transformers chooses them by the longest row of a pass, so one row would change its neighbours.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from kfp_rlhf.trainer.data.batch import Padded


def original_context(config: PreTrainedConfig) -> int | None:
    """The most tokens for which a LongRoPE model uses its short factors. It is None for any other model."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # Some have one for each type of layer.
    limits = (each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope")
    return next(limits, None)


class RowFrequencies:
    """Gives each row of a padded pass the frequencies that it would have alone."""

    def __init__(self, body: nn.Module, limit: int) -> None:
        self.limit = limit
        self.is_long = torch.tensor([False])  # [S]
        for module in body.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                module.forward = functools.partial(self._rotations, module.forward)

    def expect(self, mask: Tensor) -> None:
        """Call it before a pass with the rows' mask, which includes any cached tokens. [S, L]"""
        self.is_long = mask.sum(-1) > self.limit

    def as_sampled(self, rows: Padded) -> Padded:
        """Adds a copy of the start of each long row, since its tokens were sampled while the row was still short."""
        long = (rows.mask.sum(-1) > self.limit).nonzero()[:, 0]
        count, width = rows.tokens.shape
        starts = rows.mask[long] & (torch.arange(width, device=long.device) < self.limit)
        copy_of = torch.arange(count, device=long.device)
        copy_of[long] = count + torch.arange(len(long), device=long.device)
        row, column = rows.origin // width, rows.origin % width
        origin = torch.where(column < self.limit, copy_of[row], row) * width + column
        return Padded(torch.cat([rows.tokens, rows.tokens[long]]), torch.cat([rows.mask, starts]), origin)

    def _rotations(
        self,
        rotate: Callable[..., tuple[Tensor, ...]],
        states: Tensor,
        position_ids: Tensor,
        *more: Any,
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """The model's own function goes by the highest position, so it is called once for each set of factors."""
        short = rotate(states, position_ids.clamp(max=self.limit - 1), *more, **options)
        long = rotate(states, nn.functional.pad(position_ids, (0, 1), value=self.limit), *more, **options)
        is_long = self.is_long[:, None, None]
        return tuple(torch.where(is_long, one[:, :-1], other) for one, other in zip(long, short, strict=True))
