"""Each process holds a slice of every weight, and a block is whole only while it runs: PyTorch's FSDP2."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from kfp_rlhf.trainer.config import TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.adamw import AdamWLearner
from kfp_rlhf.trainer.parallel.learner import Learner
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.strategy import N, PassModule, RunPass, Strategy


class FullySharded(Strategy):
    def frozen(self, network: N) -> N:
        self._shard(network.requires_grad_(False), self.spec.offload or self.offload_frozen, may_round=True)
        return network

    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        return ShardedLearner(self, network, self._shard(network, self.spec.offload, may_round=False), settings)

    @contextlib.contextmanager
    def passes(self, network: Network) -> Iterator[RunPass]:
        with self.in_lockstep(network, self.wrappers[network]) as run:
            yield run
        self.wrappers[network].reshard()  # The embeddings and the head stay whole until a backward pass, or this.

    @contextlib.contextmanager
    def whole(self, network: Network) -> Iterator[RunPass]:
        wrapper = self.wrappers[network]
        blocks: list[Any] = network.blocks()
        for block in blocks:
            block.set_reshard_after_forward(False)
        with torch.no_grad():
            wrapper(network.idle)  # This gathers each block, which then stays.
            yield wrapper
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()
        wrapper.reshard()

    def _shard(self, network: Network, offload: bool, may_round: bool) -> PassModule:
        mesh = DeviceMesh.from_group(self.world.group(), self.device.type)
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        place = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if offload else OffloadPolicy()
        wrapper = self.wrappers[network] = PassModule(network)
        # The weights are still a map of their file, so at most one block is ever whole in memory.
        for part in (*network.blocks(), wrapper):
            self.cast(network, part, may_round)
            fully_shard(part, mesh=mesh, mp_policy=precision, offload_policy=place)
        return wrapper


class ShardedLearner(AdamWLearner):
    def __init__(self, strategy: Strategy, network: Network, wrapper: PassModule, settings: TrainSettings) -> None:
        super().__init__(strategy, network, settings)
        self.wrapper = wrapper
        self.shards: dict[str, Any] = dict(network.named_parameters())  # Each is a DTensor, cut by rows.
        self._allocate_moments()

    def _gradients(self) -> dict[str, Tensor]:
        gradients = {name: _local(shard.grad) for name, shard in self.shards.items() if shard.grad is not None}
        self.network.zero_grad()
        return gradients

    def _weights(self) -> list[Piece]:
        def start(shape: torch.Size) -> int:
            return self.world.rank * math.ceil(shape[0] / self.world.size) * shape[1:].numel()

        return [Piece(name, start(shard.shape), _local(shard)) for name, shard in self.shards.items()]


def _local(shard: Any) -> Tensor:
    local: Tensor = shard.detach().to_local()
    return local.view(-1)
