"""The `ep` and `ep_zero` plugins. Each rank takes its own samples, and holds every weight but the others' experts."""

import contextlib
import operator
import os

from torch import nn

from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.config.mesh import ModelShape, plan_mesh
from kfp_rlhf.trainer.config.stages.moe import MoeSettings
from kfp_rlhf.trainer.config.strategies import StrategySpec
from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.experts.groups import Groups
from kfp_rlhf.trainer.parallel.experts.layer import SpreadExperts
from kfp_rlhf.trainer.parallel.experts.learner import ExpertLearner
from kfp_rlhf.trainer.parallel.experts.stored import experts_left_unread
from kfp_rlhf.trainer.parallel.learner import Learner
from kfp_rlhf.trainer.parallel.strategy import N, RunPass, Strategy
from kfp_rlhf.trainer.parallel.world import World

_OVERLAPPED_CHUNKS = 4


class ExpertParallel(Strategy):
    def __init__(self, settings: MoeSettings, world: World, spec: StrategySpec) -> None:
        super().__init__(settings, world, spec)
        self.settings = settings
        self.per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world.size > 1 else 1
        mesh = plan_mesh(settings, world.size, self.per_node)
        self.groups = Groups.form(world, mesh, self.per_node if settings.hierarchical_alltoall else None)
        self.dealer, self.micro_batch_samples = self.groups.stage, settings.microbatch_size
        self.balance_every = settings.load_balance_interval if settings.load_balance else 0

    def loading(self) -> contextlib.AbstractContextManager[None]:
        return experts_left_unread()

    def frozen(self, network: N) -> N:
        self.place(network.requires_grad_(False), may_round=True)
        return network

    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        return ExpertLearner(self, network, settings)

    def passes(self, network: Network) -> contextlib.AbstractContextManager[RunPass]:
        return self.in_lockstep(network, operator.call)

    def parts(self, network: Network) -> list[nn.Module]:
        """What this rank runs, in order. The rest stays a map of its file, unread."""
        model, blocks, stage = network.model, network.blocks(), self.groups.pipeline
        depth = len(blocks) // stage.size
        before = [model.get_input_embeddings()] if stage.rank == 0 else []
        after = [model.base_model.norm, model.get_output_embeddings()] if stage.rank == stage.size - 1 else []
        return [*before, *blocks[stage.rank * depth :][:depth], *after]

    def place(self, network: Network, may_round: bool) -> list[SpreadExperts]:
        """Cut the experts down to this rank's before they are cast, so that the others are never read."""
        shape = ModelShape(len(experts_in(network)[0].get_parameter("down_proj")), len(network.blocks()))
        plan_mesh(self.settings, self.world.size, self.per_node, shape)
        chunks = _OVERLAPPED_CHUNKS if self.settings.comm_overlap else 1
        layers = []
        for part in self.parts(network):
            layers += [SpreadExperts(experts, self.groups, chunks) for experts in experts_in(part)]
            self.cast(network, part, may_round)
            part.to(self.device)
        network.model.base_model.rotary_emb.to(self.device)
        return layers
