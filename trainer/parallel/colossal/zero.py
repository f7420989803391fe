"""ZeRO 1 and 2: every process holds the working weights, and a slice of the optimizer's state."""

import contextlib
import math
from collections.abc import Callable

import torch.distributed as dist
from colossalai.booster.plugin import LowLevelZeroPlugin
from torch import Tensor

from kfp_rlhf.trainer.config import Sharding, TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.colossal.boosted import FIXED_SCALE, PRECISIONS, BoostedLearner
from kfp_rlhf.trainer.parallel.ddp import Replicated
from kfp_rlhf.trainer.parallel.learner import Learner
from kfp_rlhf.trainer.parallel.pieces import Piece


class Zero(Replicated):
    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        self.world.group()
        plugin = LowLevelZeroPlugin(
            stage=int(self.spec.sharding),
            precision=PRECISIONS[self.dtype],
            max_norm=settings.max_grad_norm or math.inf,
            cpu_offload=self.spec.offload,
            overlap_communication=False,
            cast_inputs=False,
            **FIXED_SCALE,
        )
        return ZeroLearner(self, network, settings, plugin)


class ZeroLearner(BoostedLearner):
    precision_mixin = "mixed_precision_mixin"

    def _accumulate(self, compute: Callable[[], dict[str, Tensor]], factor: float, last: bool) -> dict[str, Tensor]:
        keeps_whole_gradients = self.strategy.spec.sharding == Sharding.OPTIMIZER
        with self.optimizer.no_sync() if keeps_whole_gradients and not last else contextlib.nullcontext():
            metrics: dict[str, Tensor] = self.wrapper(compute)
            self._backward(metrics["loss"] * factor)
        return metrics

    def _masters(self) -> list[tuple[Piece, Tensor]]:
        masters = []
        for name, weight in self.trained.items():
            master = self.optimizer.working_to_master_param[id(weight)]  # Flat, and padded to divide evenly.
            start = self.world.rank * len(master)
            masters.append((Piece(name, start, master.data[: max(0, self.shapes[name].numel() - start)]), master))
        return masters

    def _refresh_copies(self) -> None:
        super()._refresh_copies()
        for piece, master in self._masters():
            working = self.optimizer._working_param_to_padded_working_param[self.trained[piece.name]]
            dist.all_gather(list(working.chunk(self.world.size)), master.to(working))
