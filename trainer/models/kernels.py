"""`use_kernels`: torch.compile fuses what lies between a block's matrix products. Attention stays as it is."""

import contextlib
import os
import shutil
import warnings
from typing import Any

import torch

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.network import Network

_FUSED = "_kfp_rlhf_fused"
# All blocks share one program. Each role, with gradients and without, needs a variant of it.
_MOST_VARIANTS = 64


def require_compiler(device: torch.device) -> None:
    compiler = os.environ.get("CXX", "g++") if device.type == "cpu" else os.environ.get("CC", "gcc")
    if not shutil.which(compiler):
        raise InputError(f"use_kernels needs a compiler, and there is no {compiler}. Install it, or leave that off.")


def fuse(network: Network) -> None:
    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    # Transformers' grouped product asks for torch's version through a cache, and the answer cannot change.
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`-wrapped function at 'moe.py")
    for block in network.blocks():
        if not vars(block).get(_FUSED):
            vars(block).update({_FUSED: True, "forward": torch.compile(block.forward, dynamic=True)})


def unfused() -> contextlib.AbstractContextManager[Any]:
    """For decoding. A fused block rounds its weights anew in every pass, which costs more than one token's work."""
    return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
