"""The published checkpoints' keys. Transformers converts from them as it loads, and back to them as it saves."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import Chunk, Concatenate, Transpose, WeightConverter, WeightRenaming


class _JoinGateAndUp(Concatenate):
    @property
    def reverse_op(self) -> "_SplitGateFromUp":
        return _SplitGateFromUp(self.dim)


class _SplitGateFromUp(Chunk):
    """The gate is twice as wide as `up`, where `Chunk` cuts in equal parts."""

    def convert(self, input_dict: dict[str, Tensor], target_patterns: list[str], **_: Any) -> dict[str, Tensor]:
        [joined] = input_dict.values()
        parts = joined.tensor_split([2 * joined.shape[self.dim] // 3], self.dim)
        return {name: part.contiguous() for name, part in zip(target_patterns, parts, strict=True)}

    @property
    def reverse_op(self) -> _JoinGateAndUp:
        return _JoinGateAndUp(self.dim)


# The published experts are [E, in, out]. Ours are [E, out, in], as Mixtral's are.
PUBLISHED_KEYS = [
    WeightRenaming("mlp.gate_weight", "mlp.gate.weight"),
    WeightConverter(
        ["mlp.experts.wi_gate", "mlp.experts.wi_up"], "mlp.experts.gate_up_proj", [_JoinGateAndUp(2), Transpose(1, 2)]
    ),
    WeightConverter("mlp.experts.wo", "mlp.experts.down_proj", [Transpose(1, 2)]),
]
