"""The groups that a rank belongs to."""

import functools
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from kfp_rlhf.trainer.config import Mesh
from kfp_rlhf.trainer.parallel.world import World


class Groups(NamedTuple):
    pipeline: World  # One rank of each stage. They take the same samples.
    stage: World  # The ranks that hold the same layers. They take different samples.
    ends: World  # The first stage and the last, which both hold tied embeddings.
    replicas: World  # The ranks that hold the same experts.
    experts: World  # Neighbours that hold one copy of the experts between them.
    hops: tuple[World, ...]  # The way to those: directly, or inside the node and then between the nodes.

    @classmethod
    def form(cls, world: World, mesh: Mesh, per_node: int | None) -> Self:
        """All ranks form the groups together. With `per_node`, an exchange that spans nodes takes two hops."""
        form_once = functools.cache(functools.partial(_form, world))

        def among(rows: Tensor) -> World:
            """Each row of ranks becomes a group. This rank's is returned."""
            return form_once(*map(tuple, rows.flatten(0, -2).tolist()))

        ranks = torch.arange(world.size).view(mesh)  # [pp, dp, ep]
        hops = [ranks]
        if per_node and 1 < per_node < mesh.ep:
            by_node = ranks.unflatten(2, (-1, per_node))
            hops = [by_node, by_node.mT]
        return cls(
            pipeline=among(ranks.permute(1, 2, 0)),
            stage=among(ranks.flatten(1)),
            ends=among(ranks[sorted({0, mesh.pp - 1})].view(1, -1)),
            replicas=among(ranks.mT),
            experts=among(ranks),
            hops=tuple(among(rows) for rows in hops if mesh.ep > 1),
        )


def _form(world: World, *members: tuple[int, ...]) -> World:
    """A rank that is in no group, or alone in one, gets a world of its own, in which nothing is ever sent."""
    channel = dist.new_subgroups_by_enumeration(list(map(list, members)))[0] if len(members[0]) > 1 else None
    if channel is None:
        return World(0, 1, world.device)
    return World(channel.rank(), channel.size(), world.device, channel)
