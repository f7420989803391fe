"""Ways of spreading a model over processes. A stage asks for one by name, and never asks which it got."""

import importlib

from kfp_rlhf.trainer.config.common import ModelSettings, TrainSettings
from kfp_rlhf.trainer.config.moe import MoeSettings
from kfp_rlhf.trainer.config.strategies import STRATEGIES
from kfp_rlhf.trainer.parallel.learner import Learner, Loss
from kfp_rlhf.trainer.parallel.strategy import Run, Strategy
from kfp_rlhf.trainer.parallel.world import World


def strategy_for(settings: ModelSettings) -> Strategy:
    """Each engine is a module here, imported only when it is asked for."""
    layout = STRATEGIES[settings.strategy if isinstance(settings, TrainSettings) else "ddp"]
    if isinstance(settings, MoeSettings):
        layout = settings.plugin_layout() or layout
    module, name = layout.engine.rsplit(".", 1)
    engine: type[Strategy] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return engine(settings, World.join(), layout)


__all__ = ["Learner", "Loss", "Run", "Strategy", "World", "strategy_for"]
