"""Ways of spreading a model over processes. A stage asks for one by name, and never asks which it got."""

from kfp_rlhf.trainer.config.common import ModelSettings, TrainSettings
from kfp_rlhf.trainer.parallel.ddp import Replicated
from kfp_rlhf.trainer.parallel.strategy import Learner, Loss, Strategy
from kfp_rlhf.trainer.parallel.world import World

STRATEGIES: dict[str, type[Strategy]] = {"naive": Replicated, "ddp": Replicated}


def strategy_for(settings: ModelSettings) -> Strategy:
    name = settings.strategy if isinstance(settings, TrainSettings) else "ddp"
    return STRATEGIES[name](settings, World.join())


__all__ = ["Learner", "Loss", "Strategy", "World", "strategy_for"]
