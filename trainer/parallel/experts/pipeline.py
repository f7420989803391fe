"""The `hybrid` plugin: the layers are cut into stages, which PyTorch's pipeline schedules run."""

import contextlib
import functools
from collections.abc import Callable, Sequence, Sized

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.experts.engine import ExpertParallel
from kfp_rlhf.trainer.parallel.experts.layer import SpreadExperts
from kfp_rlhf.trainer.parallel.experts.learner import ExpertLearner
from kfp_rlhf.trainer.parallel.experts.stage import Stage
from kfp_rlhf.trainer.parallel.learner import Learner, Loss
from kfp_rlhf.trainer.parallel.strategy import R, RunPass, S

_SCORED_AT_ONCE = 16  # A schedule keeps a buffer for each of its passes.

# Some samples, and what gives their loss on the last stage.
Pass = tuple[Sequence[Sized], Callable[[], Tensor]]


class Pipelined(ExpertParallel):
    @functools.cached_property
    def stages(self) -> dict[Network, Stage]:
        return {}

    def place(self, network: Network, may_round: bool) -> list[SpreadExperts]:
        layers = super().place(network, may_round)
        self.stages[network] = Stage(network, self.parts(network))
        return layers

    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        return PipelinedLearner(self, network, settings)

    def passes(self, network: Network) -> contextlib.AbstractContextManager[RunPass]:
        raise RlhfError("A pipeline scores whole sequences, and cannot sample. Sample from the export.")

    def map(self, network: Network, compute: Callable[[list[S]], Sequence[R]], samples: Sequence[S]) -> list[R]:
        results: dict[int, R] = {}

        def score(group: list[int], some: list[S]) -> Tensor:
            results.update(zip(group, compute(some), strict=False))
            return torch.zeros(())

        groups = self.micro_batches(network, samples)
        groups += [[]] * (max(self.world.gather(len(groups))) - len(groups))  # Others need this rank's experts.
        batches = [(group, [samples[index] for index in group] or [min(samples, key=len)]) for group in groups]
        passes: list[Pass] = [(some, functools.partial(score, group, some)) for group, some in batches]
        with torch.no_grad():
            for start in range(0, len(passes), _SCORED_AT_ONCE):
                self.run(network, passes[start : start + _SCORED_AT_ONCE])
        return self.world.collect(results)

    def run(self, network: Network, passes: Sequence[Pass]) -> None:
        """Each pass forward, and backward too unless gradients are off."""
        stage, group, learns = self.stages[network], self.groups.pipeline, torch.is_grad_enabled()
        # A schedule wants one shape for all its parcels. They are padded on the wire only.
        lengths = [[len(sample) for sample in some] for some, _ in passes]
        stage.rows = max(sum(each) if network.packed else len(each) * max(each) for each in lengths)
        stage.passes = (compute for _, compute in passes)

        def shaped(*shape: int) -> Tensor:
            return torch.empty(shape, device="meta", requires_grad=learns)

        inputs = torch.zeros(1) if stage.is_first else shaped(stage.rows, stage.width_in)
        outputs = shaped() if stage.is_last else shaped(stage.rows, stage.width_out)
        wrapped = PipelineStage(stage, group.rank, group.size, self.device, inputs, outputs, group=group.channel)
        # 1F1B holds the activations of at most a pass for each stage. With fewer passes than that, so does GPipe.
        schedule = Schedule1F1B if learns and len(passes) >= group.size else ScheduleGPipe
        unread = torch.zeros(len(passes))  # The passes bring their own tokens and targets.
        schedule(wrapped, len(passes), (lambda loss, _: loss) if learns else None, scale_grads=False).step(
            *[unread][: stage.is_first], target=unread, return_outputs=False
        )


class PipelinedLearner(ExpertLearner):
    strategy: Pipelined

    def _terms(self, loss: Loss[S], passes: Sequence[tuple[list[S], float]]) -> list[dict[str, Tensor]]:
        terms = []

        def weighted(some: list[S], weight: float) -> Tensor:
            metrics = self._counted(functools.partial(loss, self.network, some), counts=weight > 0)
            if weight:
                terms.append({name: figure.detach() for name, figure in metrics.items()})
            return metrics["loss"] * (weight * self.loss_scale)

        self.strategy.run(self.network, [(some, functools.partial(weighted, some, weight)) for some, weight in passes])
        return terms
