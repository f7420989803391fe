"""Every process holds the whole model: PyTorch's DistributedDataParallel, or nothing at all for one process."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kfp_rlhf.trainer.config import TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.adamw import AdamWLearner
from kfp_rlhf.trainer.parallel.learner import Learner, Loss
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.strategy import N, PassModule, RunPass, S, Strategy

_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters  # The releases of torch differ.
_NO_BUFFER_SYNC: Any = {
    "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers": False
}


class Replicated(Strategy):
    def frozen(self, network: N) -> N:
        self.cast(network, network.requires_grad_(False), may_round=True)
        network.offloaded = self.offload_frozen
        return network if network.offloaded else network.to(self.device)

    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        self.cast(network, network, may_round=False)
        return ReplicatedLearner(self, network.to(self.device), settings)

    @contextlib.contextmanager
    def passes(self, network: Network) -> Iterator[RunPass]:
        if network.offloaded:
            network.to(self.device)
        with torch.no_grad():
            yield operator.call
        if network.offloaded:
            network.cpu()

    @contextlib.contextmanager
    def whole(self, network: Network) -> Iterator[RunPass]:
        with self.passes(network) as run:
            # Rounding the weights for each token would cost more than the token.
            projections, head = network.projections(), network.model.get_output_embeddings()
            rounded = {
                (module, name): weight.to(self.dtype)
                for (module, name), weight in network.slots().items()
                if network.packed and weight.dtype != self.dtype and (weight in projections or module is head)
            }
            with network.substituting(rounded):
                yield run


class ReplicatedLearner(AdamWLearner):
    def __init__(self, strategy: Strategy, network: Network, settings: TrainSettings) -> None:
        super().__init__(strategy, network, settings)
        self._allocate_moments()
        self.wrapper = PassModule(network)
        if self.world.size > 1:
            # An architecture that we do not know may have parts that text never reaches, such as a vision tower.
            self.wrapper = DistributedDataParallel(
                self.wrapper,
                init_sync=False,  # Every rank has loaded the same weights, and drawn new ones from the same seed.
                find_unused_parameters=not network.packed,
                gradient_as_bucket_view=True,
                **_NO_BUFFER_SYNC,
            )
        elif strategy.device.type == "cpu":
            # Or each pass would fill, and then add, a gradient of the whole table's size for the few rows that it read.
            for module in network.modules():
                if isinstance(module, nn.Embedding) and module.weight.requires_grad:
                    module.sparse = True

    def backward(self, loss: Loss[S], samples: Sequence[S]) -> dict[str, Any]:
        # Autocast keeps its rounded weights until its outermost block ends, so all the passes share one set.
        with torch.autocast(self.strategy.device.type, enabled=False):
            return super().backward(loss, samples)

    def _accumulate(self, compute: Callable[[], dict[str, Tensor]], factor: float, last: bool) -> dict[str, Tensor]:
        with contextlib.ExitStack() as stack:
            if isinstance(self.wrapper, DistributedDataParallel) and not last:
                stack.enter_context(self.wrapper.no_sync())
            return super()._accumulate(compute, factor, last)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: w.grad.to_dense().view(-1) for name, w in self.trained.items() if w.grad is not None}

    def _update(self, lr: float) -> float:
        norm = super()._update(lr)
        # DDP's gradients are views of its buckets. Without them, the next passes would add up in a second copy.
        self.network.zero_grad(set_to_none=self.world.size == 1)
        return norm

    def _weights(self) -> list[Piece]:
        # The ranks take turns to own a weight, so that they share the work of saving.
        return [
            Piece(name, 0, weight.data.view(-1), owned=index % self.world.size == self.world.rank)
            for index, (name, weight) in enumerate(self.trained.items())
        ]
