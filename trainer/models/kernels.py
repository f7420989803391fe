"""`use_kernels`: torch.compile fuses what lies between a block's matrix products, and the softmax of the logits."""

import functools
import os
import shutil
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx.experimental import _config as shapes_config
from torch.utils.checkpoint import checkpoint

from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.network import Network

# All blocks share one program. Each role, with gradients and without, needs a variant of it.
_MOST_VARIANTS = 64
# The arithmetic of a run on one device, from which fusing is expected to repay the compiler. It is half an hour
# on two cores, and five minutes on a GPU that sustains 330 TFLOPS.
_FLOPS_TO_REPAY = {"cuda": 1e17, "cpu": 2e14}


def require_compiler(device: torch.device) -> None:
    compiler = os.environ.get("CXX", "g++") if device.type == "cpu" else os.environ.get("CC", "gcc")
    if not shutil.which(compiler):
        raise InputError(f"use_kernels needs a compiler, and there is no {compiler}. Install it, or leave that off.")


def repays_fusing(networks: Iterable[Network], tokens: float, device: torch.device) -> bool:
    """Whether a process that takes this many tokens through the networks can fuse them, and gains by it."""
    weights = sum(weight.numel() for network in networks if network.learns for weight in network.parameters())
    return 6 * weights * tokens >= _FLOPS_TO_REPAY[device.type] and _can_compile(device)


def fuse(network: Network) -> None:
    if network.fused:
        return
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    torch._dynamo.config.specialize_float = True  # Or each program is traced twice, first with symbols for its floats.
    # Or sizes that happen to be equal in the first pass are taken to be one, and a later pass compiles again.
    shapes_config.use_duck_shape = False
    # Transformers' grouped product asks for torch's version through a cache, and the answer cannot change.
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`-wrapped function at 'moe.py")
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # fp32 means fp32.
    for block in network.blocks():
        block.forward = _compiled(block.forward)
    network.fused = True


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpointing stays outside. Inside, any part that cannot be traced would leave the whole block unfused."""
    if isinstance(forward, functools.partial) and forward.func is checkpoint:
        return functools.partial(checkpoint, _compiled(*forward.args), **forward.keywords)
    return torch.compile(forward, dynamic=True)


def _can_compile(device: torch.device) -> bool:
    """Tries it, for it needs a compiler, Python's headers, a cache that can hold code, and a recent GPU."""
    try:
        require_compiler(device)
        torch.compile(lambda values: values.sin(), fullgraph=True)(torch.ones(2, device=device))
    except Exception as error:  # Each missing part fails in its own way.
        log.info(f"This run would gain from fused kernels, but goes on without them: {first_line(error)}")
        return False
    return True
