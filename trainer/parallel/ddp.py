"""Every process holds the whole model: PyTorch's DistributedDataParallel, or nothing at all for one process."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.pytorch_utils import Conv1D

from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.strategy import Learner, Loss, N, S, Strategy


class Replicated(Strategy):
    def frozen(self, network: N) -> N:
        return self._placed(network.requires_grad_(False), may_round=True)

    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        return ReplicatedLearner(self, self._placed(network, may_round=False), settings)

    def _placed(self, network: N, may_round: bool) -> N:
        """Autocast rounds a projection's weight on every use, so a frozen one is stored rounded, at half the size.

        In a model that will be exported, that is done only where it loses nothing.
        """
        network.compute_dtype = self.dtype
        for module in network.model.base_model.modules():
            if isinstance(module, nn.Linear | Conv1D) and not module.weight.requires_grad:
                rounded = module.weight.data.to(self.dtype)
                if may_round or torch.equal(rounded.float(), module.weight.data):
                    module.weight.data = rounded
        return network.to(self.device)


class ReplicatedLearner(Learner):
    def __init__(self, strategy: Strategy, network: Network, settings: TrainSettings) -> None:
        super().__init__(strategy)
        self.max_grad_norm = settings.max_grad_norm or float("inf")
        self.weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        groups = [
            {"params": [w for w in self.weights.values() if w.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [w for w in self.weights.values() if w.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.scaler = torch.GradScaler(strategy.device.type, init_scale=2.0**10, enabled=strategy.dtype == torch.half)
        self.module: nn.Module = network
        if strategy.world.size > 1:
            # An architecture that we do not know may have parts that text never reaches, such as a vision tower.
            self.module = DistributedDataParallel(
                network, forward_sync_buffers=False, find_unused_parameters=not network.packed
            )

    def _accumulate(self, loss: Loss[S], samples: list[S], weight: float, last: bool) -> dict[str, Tensor]:
        with contextlib.ExitStack() as stack:
            if isinstance(self.module, DistributedDataParallel) and not last:
                stack.enter_context(self.module.no_sync())
            figures = loss(self.module, samples)
            # DDP averages over the ranks, and the loss is a sum.
            self.scaler.scale(figures["loss"] * weight * self.strategy.world.size).backward()
        return figures

    def step(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), self.max_grad_norm)
        self.scaler.step(self.optimizer)  # Under fp16 it skips a step whose gradient overflowed.
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm.item()

    def state_dict(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weight in self.weights.items():
            weight.data.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
