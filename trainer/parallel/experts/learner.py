"""Training a model whose experts are spread. Gradients are summed over the ranks that hold the same weight."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.config.strategies import Sharding
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.adamw import AdamWLearner
from kfp_rlhf.trainer.parallel.experts.layer import SpreadExperts
from kfp_rlhf.trainer.parallel.experts.placement import balanced, rank_loads
from kfp_rlhf.trainer.parallel.experts.shards import Shards
from kfp_rlhf.trainer.parallel.learner import Loss
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.strategy import S

if TYPE_CHECKING:
    from kfp_rlhf.trainer.parallel.experts.engine import ExpertParallel

R = TypeVar("R")


class ExpertLearner(AdamWLearner):
    def __init__(self, strategy: "ExpertParallel", network: Network, settings: TrainSettings) -> None:
        super().__init__(strategy, network, settings)  # It notes the shapes while the model is whole.
        self.groups, self.balance_every = strategy.groups, strategy.balance_every
        self.layers = strategy.place(network, may_round=False)
        self.names = {weight: name for name, weight in network.named_parameters()}
        self.layer_of = {self.names[weight]: layer for layer in self.layers for weight in layer.module.parameters()}
        self.shards = self._shard(strategy)
        self._allocate_moments()
        self._tokens = torch.tensor(0)  # [layers, E], since the last balancing
        self._steps = 0

    def backward(self, loss: Loss[S], samples: Sequence[S]) -> dict[str, Any]:
        return super().backward(loss, samples) | {"rank_imbalance": self._count_tokens()}

    def step(self, lr: float) -> float:
        norm = super().step(lr)
        # A checkpoint holds no placement, so the first step of a run, new or resumed, is followed by a balancing.
        if self.balance_every and self._steps % self.balance_every == 0 and self.layers:
            for layer, tokens in zip(self.layers, self._tokens.tolist(), strict=True):
                self._move(layer, balanced(layer.placement, tokens, layer.group.size))
            self._tokens.zero_()
        self._steps += 1
        return norm

    def _shard(self, strategy: "ExpertParallel") -> list[Shards]:
        groups, sharding, model = self.groups, strategy.spec.sharding, self.network.model
        tied = {*model.get_input_embeddings().parameters()} & {*model.get_output_embeddings().parameters()}
        # A pipeline's ends work on different passes at any time, so they cannot sum their gradients pass by pass.
        ends = groups.ends, min(sharding, Sharding.OPTIMIZER) if groups.pipeline.size > 1 else sharding
        kinds = {"tied": ends, "expert": (groups.replicas, sharding), "dense": (groups.stage, sharding)}
        together: dict[tuple[str, int], dict[str, torch.nn.Parameter]] = {}
        for index, part in enumerate(strategy.parts(self.network)):
            for weight in (weight for weight in part.parameters() if weight.requires_grad):
                name = self.names[weight]
                key = ("tied", 0) if weight in tied else ("expert" if name in self.layer_of else "dense", index)
                together.setdefault(key, {})[name] = weight
        return [Shards(weights, *kinds[kind]) for (kind, _), weights in together.items()]

    def _accumulate(self, compute: Callable[[], dict[str, Tensor]], factor: float, last: bool) -> dict[str, Tensor]:
        metrics = self._counted(compute, counts=factor > 0)
        (metrics["loss"] * (factor / self.world.size * self.loss_scale)).backward()
        return metrics

    def _counted(self, compute: Callable[[], R], counts: bool) -> R:
        """A forward pass. Its tokens count toward the load once, however often blocks are recomputed."""
        for layer in self.layers:
            layer.counting = counts
        try:
            return compute()
        finally:
            for layer in self.layers:
                layer.counting = False

    def _count_tokens(self) -> float:
        """The step's busiest rank's rows over the mean, with the layers added up."""
        loads = []
        if self.layers:
            tokens = torch.stack([layer.tokens for layer in self.layers])
            if self.groups.stage.size > 1:
                dist.all_reduce(tokens, group=self.groups.stage.channel)
            self._tokens = self._tokens + tokens.cpu()
            for layer, own in zip(self.layers, tokens.tolist(), strict=True):
                loads.append(rank_loads(layer.placement, own, layer.group.size))
                layer.tokens.zero_()
        loads = [each for stage in self.groups.pipeline.gather(loads) for each in stage]
        return sum(map(max, loads)) * self.groups.experts.size / sum(map(sum, loads))

    def _move(self, layer: SpreadExperts, placement: Sequence[int]) -> None:
        if placement == layer.placement:
            return
        for weight in layer.module.parameters():
            layer.move(weight.data, placement)
        for shards in self.shards:
            for name in (name for name in shards.weights if self.layer_of.get(name) is layer):
                for moment in self.moments[name]:
                    layer.move(whole := shards.whole(name, moment), placement)
                    moment.copy_(shards.own(name, whole))
        layer.settle(placement)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: gradient for shards in self.shards for name, gradient in shards.gradients().items()}

    def _update(self, lr: float) -> float:
        norm = super()._update(lr)
        self._share_weights()
        return norm

    def _restored(self) -> None:
        self._share_weights()

    def _share_weights(self) -> None:
        for shards in self.shards:
            shards.share()

    def _weights(self) -> list[Piece]:
        frozen = [
            Piece(name, 0, self.network.get_parameter(name).data.view(-1), owned=self.groups.replicas.rank == 0)
            for name in self.layer_of
            if name not in self.decays
        ]
        return [piece for shards in self.shards for piece in shards.pieces()] + frozen

    def _located(self, piece: Piece) -> Sequence[Piece]:
        name = piece.name.partition("/")[0]
        if name not in self.layer_of:
            return [piece]
        return list(self.layer_of[name].located(piece, self.shapes[name][1:].numel()))
