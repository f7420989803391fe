"""What the losses need of a softmax over the vocabulary, without copies of the logits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def softmax_statistics(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-probability, the mean log-probability, and the logsumexp. [N, V], [N] -> [3, N]

    It overwrites the logits, first with the probabilities and then with their gradient. Autograd would copy them.
    """
    statistics: Tensor = _Statistics.apply(logits, targets[:, None], temperature)  # type: ignore[no-untyped-call]
    return statistics


def fused_softmax_statistics(logits: Tensor, shift: Tensor | None, targets: Tensor, temperature: float) -> Tensor:
    """`softmax_statistics` of `logits + shift`. Logits in half precision are never written out in fp32."""
    scale = logits.new_full((), 1 / temperature, dtype=torch.float32)  # A tensor, so that any value is one program.
    chosen, mean, normaliser = _compiled()(logits, targets, scale)
    offset = 0 if shift is None else shift[:, 0].float() * scale
    return torch.stack([chosen - normaliser, mean - normaliser, normaliser + offset])


@functools.cache
def _compiled() -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    return torch.compile(_reductions, dynamic=True)


def _reductions(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scaled = logits.float() * scale
    # The gradient of `gather` would be a whole tensor of zeros. That of `where` fuses with the others.
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return torch.where(is_target, scaled, 0).sum(-1), scaled.mean(-1), scaled.logsumexp(-1)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        highest = logits.amax(-1, keepdim=True)
        shifted = logits.detach().sub_(highest)
        if temperature != 1:
            shifted /= temperature
        chosen, mean = shifted.gather(-1, targets), shifted.mean(-1, keepdim=True)
        total = shifted.exp_().sum(-1, keepdim=True)
        context.save_for_backward(shifted, total, targets)
        context.temperature = temperature
        return torch.cat([chosen - total.log(), mean - total.log(), total.log() + highest / temperature], dim=1).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        exponentials, total, targets = context.saved_tensors
        of_chosen, of_mean, of_normaliser = gradient[..., None] / context.temperature
        scale = (of_normaliser - of_chosen - of_mean) / total
        torch.addcmul(of_mean / exponentials.shape[1], exponentials, scale, out=exponentials)
        return exponentials.scatter_add_(-1, targets, of_chosen), None, None
