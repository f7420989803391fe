"""Rollout engines, which write a model's replies: the built-in sampler, or vLLM."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from kfp_rlhf.trainer.config.rollout import RolloutSettings
from kfp_rlhf.trainer.generation.sampler import Advance, Prompts, Reply, Sampler
from kfp_rlhf.trainer.generation.vllm_engine import VllmEngine, start_vllm
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.weights import Weights
from kfp_rlhf.trainer.parallel import Strategy


class RolloutEngine(Protocol):
    def update_weights(self, weights: Weights) -> None:
        """Take the model's weights as they are now: each tensor whole, with any adapter merged in.

        All ranks call it together before each `sample`, since an engine may free its copy between rollouts.
        """

    def sample(
        self, prompts: Prompts, seed: Sequence[int], temperature: float | None = None, advance: Advance = None
    ) -> list[Reply]:
        """A reply to each prompt, drawn from softmax(logits / temperature), by default at that of the settings.

        All ranks pass the same prompts and get all the replies. A reply's random numbers come from `seed` and its
        index. Its `logprobs` are the trainer's: an engine that computes its own puts those in `engine_logprobs`.
        """


# (the placed model, its stop ids) -> the engine that samples from it
EngineFactory = Callable[[LanguageModel, Sequence[int]], RolloutEngine]


def start_engine(pretrained: Pretrained, settings: RolloutSettings, strategy: Strategy) -> EngineFactory:
    """Returns a function that gives the engine for a model of this architecture.

    Call it before any weights load, so that a refusal comes early and vLLM sizes its cache on an empty GPU.
    """
    if settings.rollout_engine is None:
        return lambda model, stop_ids: Sampler(model, stop_ids, settings, strategy)
    return functools.partial(VllmEngine, start_vllm(pretrained, settings, strategy), settings, strategy)
