"""HybridAdam, on PyTorch's fused kernels. Its own are compiled at first use, and a pod has no CUDA compiler."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from colossalai.kernel.kernel_loader import CPUAdamLoader, FusedOptimizerLoader
from colossalai.nn.optimizer import HybridAdam
from torch import Tensor

from kfp_rlhf.trainer.parallel.adamw import fused_adamw
from kfp_rlhf.trainer.parallel.learner import BETAS, EPSILON


def hybrid_adam(groups: list[dict[str, Any]]) -> Any:
    """Gemini takes no subclass, so this mends an instance."""
    host = SimpleNamespace(CPUAdamOptimizer=lambda *settings: SimpleNamespace(step=_on_the_host))
    with (
        _loading(CPUAdamLoader, host),
        _loading(FusedOptimizerLoader, SimpleNamespace(multi_tensor_adam=_on_the_device)),
    ):
        optimizer = HybridAdam(groups, betas=BETAS, eps=EPSILON)
    step, update = optimizer.step, optimizer.torch_adam_update

    def step_that_clips(div_scale: float = -1) -> None:
        # For a bf16 gradient on the host, HybridAdam forgets `div_scale`, and with it the clipping.
        optimizer.torch_adam_update = lambda weight, gradient, *rest: update(
            weight, gradient.float() / abs(div_scale), *rest
        )
        step(div_scale=div_scale)

    optimizer.step = step_that_clips
    return optimizer


@contextlib.contextmanager
def _loading(loader: Any, kernels: object) -> Iterator[None]:
    """The loader inherits its `load`, which is hidden meanwhile."""
    loader.load = lambda _: kernels
    try:
        yield
    finally:
        del loader.load


# Both kernels take a `div_scale` of -1 for none.


def _on_the_host(step: int, lr: float, *arguments: Any) -> None:
    *_betas_and_epsilon, decay, _corrects_bias, weight, gradient, exp_avg, exp_avg_sq, div_scale = arguments
    fused_adamw([weight], [gradient.float()], [(exp_avg, exp_avg_sq)], step, lr, decay, abs(div_scale))


def _on_the_device(
    _chunk_size: int, _overflow: Tensor, tensors: list[list[Tensor]], lr: float, *arguments: Any
) -> None:
    *_betas_and_epsilon, step, _is_adamw, _corrects_bias, decay, div_scale = arguments
    for gradient, weight, *moments in zip(*tensors, strict=True):
        fused_adamw([weight], [gradient.float()], [moments], step, lr, decay, abs(div_scale))
