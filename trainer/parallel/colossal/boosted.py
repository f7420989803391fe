"""What ZeRO and Gemini share: a Booster, HybridAdam, and fp32 master weights behind working ones."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from colossalai.booster import Booster
from torch import Tensor, nn

from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.colossal.adam import hybrid_adam
from kfp_rlhf.trainer.parallel.learner import MOMENTS, Learner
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
    def __init__(self, strategy: Strategy, network: Network, settings: TrainSettings, plugin: Any) -> None:
        super().__init__(strategy, network, settings)
        self.weights: dict[str, nn.Parameter] = {name: network.get_parameter(name) for name in self.decays}
        stored = {name: weight.data for name, weight in network.named_parameters()}
        groups = [
            {
                "params": [self.weights[name] for name in self.decays if self.decays[name] == decay],
                "weight_decay": decay,
            }
            for decay in sorted(set(self.decays.values()))
        ]
        if strategy.dtype == torch.float32:
            strategy.cast(network, network, may_round=False)
        self.wrapper, self.optimizer = boost(plugin, strategy, network, hybrid_adam(groups))

        self.states: dict[str, dict[str, Any]] = {}
        for piece, key in self._masters():
            # The plugins make their master weights from the rounded ones, which loses what earlier stages learned.
            piece.values.copy_(stored[piece.name].reshape(-1)[piece.start : piece.start + len(piece.values)])
            self.states[piece.name] = self.optimizer.optim.state[key] = {"step": 0} | {
                kind: piece.values.new_zeros(self._length(piece, key)) for kind in MOMENTS
            }
        # The plugins round frozen weights too. Where that loses something, the export takes them as they were stored.
        self.frozen = {
            name: weight.data if weight.dtype in (stored[name].dtype, torch.float32) else stored[name]
            for name, weight in network.named_parameters()
            if name not in self.decays
        }

    @abstractmethod
    def _masters(self) -> list[tuple[Piece, Tensor]]:
        """This rank's piece of each master weight, and the tensor that HybridAdam knows it by."""

    @abstractmethod
    def _scaler(self) -> Any:
        """The plugin's loss scaler. It has one under fp16 only."""

    def _length(self, piece: Piece, key: Tensor) -> int:
        """How many values HybridAdam updates for a piece, with any padding."""
        return len(piece.values)

    def _backward(self, loss: Tensor) -> None:
        if self.strategy.dtype == torch.half:
            self._scaler().scale.fill_(self.loss_scale)
        self.optimizer.backward(loss)

    def _update(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer._current_grad_norm = math.inf  # A step that overflows leaves it as it is.
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(self.optimizer.get_grad_norm()) / self.loss_scale

    def _weights(self) -> list[Piece]:
        frozen = [Piece(name, 0, values.reshape(-1), self.world.is_leader) for name, values in self.frozen.items()]
        return [piece for piece, _ in self._masters()] + frozen

    def _moments(self, name: str) -> Sequence[Tensor]:
        return [self.states[name][kind] for kind in MOMENTS]

    def _refresh_copies(self) -> None:
        for state in self.states.values():
            state["step"] = self.counters.updates
