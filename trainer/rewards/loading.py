"""Opens the reward that a setting names, which is a model or a function."""

import functools
from collections.abc import Callable

from kfp_rlhf.trainer.config.judges import FUNCTION_TIMEOUT
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import scored_class
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel import Strategy
from kfp_rlhf.trainer.rewards import Reward
from kfp_rlhf.trainer.rewards.function import FunctionReward, load_function
from kfp_rlhf.trainer.rewards.model import ModelReward


def open_reward(
    source: ModelSource,
    max_length: int | None,
    label: str | None = None,
    plain: bool = False,
    function_timeout: float = FUNCTION_TIMEOUT,
) -> Callable[[Strategy], Reward]:
    """Checks the reward now, and returns a function that loads it."""
    if source.function:
        score = load_function(source, function_timeout)
        return lambda strategy: FunctionReward(score, strategy.world)
    pretrained = Pretrained(source, max_length)
    scored_class(pretrained, label)
    return functools.partial(ModelReward, pretrained, label=label, plain=plain)
