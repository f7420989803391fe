"""What the losses need of a softmax over the vocabulary, in the logits' own memory."""

from typing import Any

import torch
from torch import Tensor


def softmax_statistics(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-probability, the mean log-probability, and the logsumexp. [N, V], [N] -> [3, N]

    It overwrites the logits, first with the probabilities and then with their gradient. Autograd would copy them.
    """
    statistics: Tensor = _Statistics.apply(logits, targets[:, None], temperature)  # type: ignore[no-untyped-call]
    return statistics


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
