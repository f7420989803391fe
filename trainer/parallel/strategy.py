"""The interface between the stages and the ways of spreading a model over processes.

Every rank passes the same samples and gets the same answer. Who computes what, and in how many passes, is decided
here and nowhere else, which is why results do not depend on the hardware.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer.config.common import ModelSettings, Precision, TrainSettings
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.world import World

N = TypeVar("N", bound=Network)
S = TypeVar("S", bound=Sized)
R = TypeVar("R")

# (model, some of a step's samples) -> their terms of `loss` and of other figures. Terms add up over the step, so
# each is already divided by the whole step's count of tokens or samples.
Loss = Callable[[nn.Module, list[S]], dict[str, Tensor]]


class Strategy(ABC):
    def __init__(self, settings: ModelSettings, world: World) -> None:
        self.world = world
        self.device = world.device
        self.dtype = compute_dtype(settings.precision, world.device)
        self.micro_batch_tokens = settings.micro_batch_tokens

    @abstractmethod
    def frozen(self, network: N) -> N:
        """Place a model that never learns."""

    @abstractmethod
    def learner(self, network: Network, settings: TrainSettings) -> "Learner":
        """Place a model, and give it an optimizer."""

    def micro_batches(self, samples: Sequence[Sized]) -> list[list[int]]:
        """The indices of this rank's samples, in groups of similar length that each fit in memory."""
        groups: list[list[int]] = []
        room = 0
        for index in self.world.share([len(sample) for sample in samples]):
            if len(samples[index]) > room:
                groups.append([])
                room = self.micro_batch_tokens
            groups[-1].append(index)
            room -= len(samples[index])
        return groups

    @torch.no_grad()
    def map(self, compute: Callable[[list[S]], Sequence[R]], samples: Sequence[S]) -> list[R]:
        """One result for each sample, each computed once, without gradients."""
        results: dict[int, R] = {}
        for group in self.micro_batches(samples):
            results.update(zip(group, compute([samples[index] for index in group]), strict=True))
        return self.world.collect(results)


class Learner(ABC):
    """A model with its optimizer."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def backward(self, loss: Loss[S], samples: Sequence[S]) -> dict[str, Any]:
        """Add the gradient of the loss on these samples. Returns the loss's figures, summed over all of them."""
        world = self.strategy.world
        passes = [([samples[index] for index in group], 1.0) for group in self.strategy.micro_batches(samples)]
        # Ranks exchange gradients in step, so one with fewer passes, or none, makes up with passes that weigh nothing.
        passes += [([min(samples, key=len)], 0.0)] * (max(world.gather(len(passes))) - len(passes))
        terms = []
        for number, (micro_batch, weight) in enumerate(passes, start=1):
            figures = self._accumulate(loss, micro_batch, weight, last=number == len(passes))
            if weight:
                terms.append({name: figure.detach().cpu() for name, figure in figures.items()})
        terms = [term for part in world.gather(terms) for term in part]
        return {name: torch.stack([term[name] for term in terms]).sum(0).tolist() for name in terms[0]}

    @abstractmethod
    def _accumulate(self, loss: Loss[S], samples: list[S], weight: float, last: bool) -> dict[str, Tensor]:
        """One forward and backward pass. After the last, gradients are the sum over all ranks."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Clip the gradient, apply it and clear it. Returns its norm before clipping."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast else torch.float32
