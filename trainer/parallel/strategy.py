"""The interface between the stages and the ways of spreading a model over processes.

Every rank passes the same samples and gets the same answer. Who computes what, and in how many passes, is decided
here and nowhere else, which is why results do not depend on the hardware.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch
from torch import nn

from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.config.common import ModelSettings, Precision, TrainSettings
from kfp_rlhf.trainer.config.strategies import Layout
from kfp_rlhf.trainer.models.kernels import fuse, require_compiler
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.world import World

if TYPE_CHECKING:
    from kfp_rlhf.trainer.parallel.learner import Learner

N = TypeVar("N", bound=Network)
S = TypeVar("S", bound=Sized)
R = TypeVar("R")

_OPEN_GROUPS = 64  # How far back a sample looks for room. Without a limit, a large held-out set takes quadratic time.


class Run(Protocol):
    def __call__(self, compute: Callable[[], R], /) -> R:
        """Do what `compute` does: one pass through all of a network, whose weights exist only in there."""


class Entry(nn.Module):
    """What an engine wraps. It sees one forward pass, whichever of the network's methods the pass calls."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.training = False

    def forward(self, compute: Callable[[], R]) -> R:
        return compute()


class Strategy(ABC):
    def __init__(self, settings: ModelSettings, world: World, layout: Layout) -> None:
        self.world, self.layout = world, layout
        self.device = world.device
        self.dtype = compute_dtype(settings.precision, world.device)
        self.micro_batch_tokens = settings.micro_batch_tokens
        self.micro_batch_samples: int | None = None
        self.dealer = world  # The ranks that take different samples.
        self.use_kernels = isinstance(settings, TrainSettings) and settings.use_kernels
        if self.use_kernels:
            require_compiler(self.device)
        self.offload_frozen = isinstance(settings, PpoSettings) and settings.offload_inference_models
        # cuDNN's attention makes a plan for each new shape, and ours differ in every pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if isinstance(settings, TrainSettings) and self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(settings.cuda_mem_frac)

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """A model that loads in here may be incomplete until it is placed."""
        return contextlib.nullcontext()

    @abstractmethod
    def frozen(self, network: N) -> N:
        """Place a model that never learns."""

    @abstractmethod
    def learner(self, network: Network, settings: TrainSettings) -> "Learner":
        """Place a model, and give it an optimizer."""

    @abstractmethod
    def passes(self, network: Network) -> contextlib.AbstractContextManager[Run]:
        """For passes without gradients. All ranks enter, and each may run any number."""

    def micro_batches(self, network: Network, samples: Sequence[Sized]) -> list[list[int]]:
        """The indices of this rank's samples, in groups that each fit in memory.

        Short samples fill the gaps that long ones left, unless the network would pad them to the longest.
        """
        groups: list[list[int]] = []
        rooms: list[int] = []
        still_open = _OPEN_GROUPS if network.packed else 1
        for index in self.dealer.share([len(sample) for sample in samples]):
            size, candidates = len(samples[index]), range(len(groups))[-still_open:]
            fitting = (n for n in candidates if size <= rooms[n] and len(groups[n]) != self.micro_batch_samples)
            if (number := next(fitting, len(groups))) == len(groups):
                groups.append([])
                rooms.append(self.micro_batch_tokens)
            groups[number].append(index)
            rooms[number] -= size
        return groups

    def map(self, network: Network, compute: Callable[[list[S]], Sequence[R]], samples: Sequence[S]) -> list[R]:
        """One result for each sample, each computed once. A call of `compute` is one pass through the network."""
        results: dict[int, R] = {}
        with self.passes(network) as run:
            for group in self.micro_batches(network, samples):
                some = [samples[index] for index in group]
                results.update(zip(group, run(lambda: compute(some)), strict=True))  # noqa: B023  # It runs at once.
        return self.world.collect(results)

    @contextlib.contextmanager
    def in_lockstep(self, network: Network, run: Run) -> Iterator[Run]:
        """For a network whose every pass needs all ranks: one that has finished makes idle passes until all have."""

        def announced(compute: Callable[[], R]) -> R:
            self.world.any(True)
            return run(compute)

        with torch.no_grad():
            yield announced
            while self.world.any(False):
                run(network.idle)

    def adopt(self, network: Network) -> None:
        network.device, network.compute_dtype = self.device, self.dtype
        if self.use_kernels:
            fuse(network)

    def cast(self, network: Network, part: nn.Module, may_round: bool) -> None:
        """Give a part's weights, which are loaded as they were stored, the types to keep them in.

        That is fp32, but for frozen projections: autocast would round those on every use, so they are kept rounded, at
        half the size. In a model that will be exported, that is done only where it loses nothing.
        """
        self.adopt(network)
        projections = network.projections()
        for weight in part.parameters():
            if type(weight) is not nn.Parameter:  # An engine has it already.
                continue
            rounded = weight.data.to(self.dtype) if weight in projections and not weight.requires_grad else None
            if rounded is not None and (may_round or torch.equal(rounded, weight.data)):
                weight.data = rounded.contiguous()
            else:
                weight.data = weight.data.float().contiguous()


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if fast else torch.float32
