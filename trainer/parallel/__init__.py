"""Ways of spreading a model over processes. A stage asks for one by name, and never asks which it got."""

import importlib

from kfp_rlhf.trainer.config import ModelSettings
from kfp_rlhf.trainer.parallel.learner import Learner, Loss, StepLoss
from kfp_rlhf.trainer.parallel.strategy import RunPass, Strategy
from kfp_rlhf.trainer.parallel.world import World


def strategy_for(settings: ModelSettings) -> Strategy:
    """Each engine is a module here, imported only when it is asked for."""
    spec = settings.execution().spec
    module, name = spec.engine.rsplit(".", 1)
    engine: type[Strategy] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return engine(settings, World.join(), spec)


__all__ = ["Learner", "Loss", "RunPass", "StepLoss", "Strategy", "World", "strategy_for"]
