"""A model in training as whole tensors on every rank, for rollout engines that keep a copy of their own."""

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.models.weights import Weights, tensor_at
from kfp_rlhf.trainer.parallel import Learner
from kfp_rlhf.trainer.parallel.pieces import Gatherer


def weights_on_every_rank(learner: Learner) -> Weights:
    """The tensors of `Learner.whole_weights`, each broadcast to every rank's device before the next is gathered.

    That method cannot feed the broadcasts, because on the other ranks it does not pause between tensors.
    """
    world, network = learner.world, learner.network
    gatherer = Gatherer([run for piece in learner._weights() for run in learner._located(piece)], world, world.device)

    def part_on_leader(name: str) -> Tensor:
        in_pieces = name in gatherer.names
        return gatherer.receive(name, learner.shapes[name]) if in_pieces else tensor_at(network, name).to(world.device)

    for name, plain in network.plain.items():
        if world.is_leader:
            whole = plain.merged(map(part_on_leader, plain.parts)).contiguous()
        else:
            whole = torch.empty_like(plain.like, device=world.device)
            for part in plain.parts:
                gatherer.send(part)
        if world.size > 1:
            dist.broadcast(whole, group=world.channel, group_src=0)
        yield name, whole
