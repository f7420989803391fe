"""Gemini frees a weight as soon as an operation needs another, even if a view of it is still in use."""

import functools
from collections.abc import Callable
from typing import Any

from colossalai.tensor.colo_tensor import INPALCE_MAPPING
from colossalai.tensor.param_op_hook import ColoParamOpHook
from torch import Tensor


class CopiesForViews(ColoParamOpHook):  # type: ignore[misc]
    """An operation that would give a view of a weight gives a copy. DeBERTa, for one, slices its positions."""

    def rewrite_op(self, operation: Callable[..., Any]) -> Callable[..., Any]:
        # ColossalAI knows those that work in place by their identity, and replaces them.
        return operation if operation in INPALCE_MAPPING else functools.partial(_unshared, operation)

    def pre_forward(self, weights: list[Tensor]) -> None:
        """Gemini's own hook fetches and frees them."""

    post_forward = pre_backward = post_backward = pre_forward


def _unshared(operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = operation(*arguments, **options)
    if isinstance(result, Tensor) and any(isinstance(each, Tensor) and _shared(each, result) for each in arguments):
        return result.clone()
    return result


def _shared(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
