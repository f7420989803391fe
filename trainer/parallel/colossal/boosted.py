"""What ZeRO and Gemini share: a Booster, HybridAdam, and fp32 master weights behind working ones."""

import math
from abc import abstractmethod
from types import SimpleNamespace
from typing import Any

import torch
from colossalai.booster import Booster
from colossalai.kernel.kernel_loader import CPUAdamLoader, FusedOptimizerLoader
from colossalai.nn.optimizer import HybridAdam
from torch import Tensor

from kfp_rlhf.trainer.config import TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.adamw import fused_adamw
from kfp_rlhf.trainer.parallel.learner import BETAS, EPSILON, MOMENTS, Learner
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.strategy import PassModule, Strategy

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
# The learner sets the loss scale. ColossalAI's own scaler would change it between scaling and unscaling.
FIXED_SCALE = {"initial_scale": 1, "growth_interval": 2**62, "hysteresis": 2**62}


def boost(plugin: Any, strategy: Strategy, network: Network, optimizer: Any = None) -> tuple[Any, Any]:
    """The plugins round buffers with the weights, which would blur rotary positions. This puts them back."""
    strategy.register(network)
    buffers = [(module, name, b.clone()) for module in network.modules() for name, b in module.named_buffers("", False)]
    wrapper, optimizer, *_ = Booster(plugin=plugin).boost(PassModule(network), optimizer)
    for module, name, values in buffers:
        setattr(module, name, values.to(strategy.device))
    return wrapper, optimizer


class BoostedLearner(Learner):
    precision_mixin: str  # The optimizer's attribute that holds the plugin's loss scaler, under fp16 only.

    def __init__(self, strategy: Strategy, network: Network, settings: TrainSettings, plugin: Any) -> None:
        super().__init__(strategy, network, settings)
        stored = {name: weight.data for name, weight in network.named_parameters()}
        groups = [
            {"params": [w for name, w in self.trained.items() if self.decays[name] == decay], "weight_decay": decay}
            for decay in sorted(set(self.decays.values()))
        ]
        if strategy.dtype == torch.float32:
            strategy.cast(network, network, may_round=False)
        self.wrapper, self.optimizer = boost(plugin, strategy, network, hybrid_adam(groups))

        for piece, key in self._masters():
            # The plugins make their master weights from the rounded ones, which loses what earlier stages learned.
            piece.values.copy_(stored[piece.name].reshape(-1)[piece.start : piece.start + len(piece.values)])
            length = max(len(piece.values), len(key))  # ZeRO's key has the padding too, and Gemini's is empty.
            moments = {kind: piece.values.new_zeros(length) for kind in MOMENTS}
            self.moments[piece.name] = list(moments.values())
            self.optimizer.optim.state[key] = {"step": 0} | moments
        # The plugins round frozen weights too. Where that loses something, the export takes them as they were stored.
        self.frozen = {
            name: (weight.data if weight.dtype in (stored[name].dtype, torch.float32) else stored[name]).contiguous()
            for name, weight in network.named_parameters()
            if name not in self.decays
        }

    @abstractmethod
    def _masters(self) -> list[tuple[Piece, Tensor]]:
        """This rank's piece of each master weight, and the tensor that HybridAdam knows it by."""

    def _backward(self, loss: Tensor) -> None:
        if self.strategy.dtype == torch.half:
            getattr(self.optimizer, self.precision_mixin).grad_scaler.scale.fill_(self.loss_scale)
        self.optimizer.backward(loss)

    def _update(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer._current_grad_norm = math.inf  # A step that overflows leaves it as it is.
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(self.optimizer.get_grad_norm()) / self.loss_scale

    def _weights(self) -> list[Piece]:
        frozen = [Piece(name, 0, values.view(-1), self.world.is_leader) for name, values in self.frozen.items()]
        return [piece for piece, _ in self._masters()] + frozen

    def _refresh_copies(self) -> None:
        for state in self.optimizer.optim.state.values():
            state["step"] = self.counters.updates
        for name, values in self.frozen.items():
            working = self.network.get_parameter(name)
            working.data = values.to(working.device, working.dtype)


def hybrid_adam(groups: list[dict[str, Any]]) -> Any:
    """HybridAdam on PyTorch's fused kernels. Its own are compiled at first use, and a pod has no CUDA compiler.

    Gemini takes no subclass, so this patches an instance.
    """
    host = SimpleNamespace(CPUAdamOptimizer=lambda *settings: SimpleNamespace(step=_on_the_host))
    # The loaders inherit their `load`, which is hidden meanwhile.
    CPUAdamLoader.load = lambda _: host
    FusedOptimizerLoader.load = lambda _: SimpleNamespace(multi_tensor_adam=_on_the_device)
    try:
        optimizer = HybridAdam(groups, betas=BETAS, eps=EPSILON)
    finally:
        del CPUAdamLoader.load, FusedOptimizerLoader.load
    step, update = optimizer.step, optimizer.torch_adam_update

    def step_that_clips(div_scale: float = -1) -> None:
        # For a bf16 gradient on the host, HybridAdam forgets `div_scale`, and with it the clipping.
        optimizer.torch_adam_update = lambda weight, gradient, *rest: update(
            weight, gradient.float() / abs(div_scale), *rest
        )
        step(div_scale=div_scale)

    optimizer.step = step_that_clips
    return optimizer


# Both kernels take a `div_scale` of -1 for none.


def _on_the_host(step: int, lr: float, *arguments: Any) -> None:
    *_betas_and_epsilon, decay, _corrects_bias, weight, gradient, exp_avg, exp_avg_sq, div_scale = arguments
    fused_adamw([weight], [gradient.float()], [(exp_avg, exp_avg_sq)], step, lr, decay, abs(div_scale))


def _on_the_device(
    _chunk_size: int, _overflow: Tensor, tensors: list[list[Tensor]], lr: float, *arguments: Any
) -> None:
    *_betas_and_epsilon, step, _is_adamw, _corrects_bias, decay, div_scale = arguments
    for gradient, weight, *moments in zip(*tensors, strict=True):
        fused_adamw([weight], [gradient.float()], [moments], step, lr, decay, abs(div_scale))
