"""One KFP component a stage, and the launchers behind them. The names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from kfp_rlhf.components.launch import run_stage

if TYPE_CHECKING:
    from kfp_rlhf.components.stages import evaluate, moe, ppo, prepare, promote, reward, reward_gate, sft

__all__ = ["evaluate", "moe", "ppo", "prepare", "promote", "reward", "reward_gate", "run_stage", "sft"]


def __getattr__(name: str) -> Any:
    """The KFP SDK is slow to import, so that waits until a component is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.stages"), name)
