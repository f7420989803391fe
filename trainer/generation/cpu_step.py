"""What a step of decoding does differently on a CPU, where it has few rows and is bound by reading the weights."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer.models.network import Network


class CpuStep:
    def __init__(self, network: Network) -> None:
        layers = [module for module in network.modules() if type(module) is nn.Linear]
        self.layers = layers if network.compute_dtype == torch.float32 else []  # Half precision has other kernels.

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        # With so few rows, a fused block's guards cost about what it saves.
        with torch.compiler.set_stance("force_eager"), contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.callback(_set_forward, layer, vars(layer).get("forward"))
                _set_forward(layer, functools.partial(_weight_first, layer))
            return step()


def _set_forward(layer: nn.Module, forward: Callable[..., Tensor] | None) -> None:
    """None gives the layer its class's own."""
    if forward is None:
        del vars(layer)["forward"]
    else:
        vars(layer)["forward"] = forward


def _weight_first(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """With a few rows on the left, MKL gains nothing from a second thread. With the weight there, it does."""
    outputs = (layer.weight @ inputs.flatten(0, -2).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
