"""PyTorch's fused AdamW, on whatever part of each weight a rank holds."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from kfp_rlhf.trainer.parallel.learner import BETAS, EPSILON, MOMENTS, Learner


class AdamWLearner(Learner):
    wrapper: nn.Module

    def _accumulate(self, compute: Callable[[], dict[str, Tensor]], factor: float, last: bool) -> dict[str, Tensor]:
        metrics: dict[str, Tensor] = self.wrapper(compute)
        (metrics["loss"] * factor * self.loss_scale).backward()
        return metrics

    @abstractmethod
    def _gradients(self) -> dict[str, Tensor]:
        """Hand over the gradient of this rank's piece of each weight that has one, flat, for one update."""

    def _allocate_moments(self) -> None:
        trained = (piece for piece in self._weights() if piece.name in self.decays)
        self.moments = {piece.name: [torch.zeros_like(piece.values) for _ in MOMENTS] for piece in trained}

    def _update(self, lr: float) -> float:
        gradients = self._gradients()
        pieces = [piece for piece in self._weights() if piece.name in gradients and len(piece.values)]
        own_norm = torch.nn.utils.get_total_norm([gradients[piece.name] for piece in pieces if piece.owned])
        norm = math.hypot(*self.world.gather(own_norm.item())) / self.loss_scale
        if math.isfinite(norm):
            divisor = self.loss_scale * max(1.0, (norm + 1e-6) / self.max_grad_norm)
            for decay in set(self.decays.values()):
                if group := [piece for piece in pieces if self.decays[piece.name] == decay]:
                    weights, grads = [piece.values for piece in group], [gradients[piece.name] for piece in group]
                    moments = [self.moments[piece.name] for piece in group]
                    fused_adamw(weights, grads, moments, self.counters.updates + 1, lr, decay, divisor)
        return norm


def fused_adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    moments: Sequence[Sequence[Tensor]],
    step: int,
    lr: float,
    decay: float,
    divisor: float,
) -> None:
    """Update number `step`, from 1. The kernel divides the gradients as it reads them."""
    device = weights[0].device
    adamw(
        weights,
        gradients,
        [first for first, _ in moments],
        [second for _, second in moments],
        max_exp_avg_sqs=[],
        state_steps=list(torch.full([len(weights)], step - 1.0, device=device)),
        fused=True,
        grad_scale=None if divisor == 1 else torch.tensor(divisor, device=device),
        amsgrad=False,
        beta1=BETAS[0],
        beta2=BETAS[1],
        lr=lr,
        weight_decay=decay,
        eps=EPSILON,
        maximize=False,
    )
