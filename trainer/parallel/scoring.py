"""Running a model over sequences without learning: log-probabilities, values and raw scores."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kfp_rlhf.trainer.data import Comparison, Example
from kfp_rlhf.trainer.data.batch import Batch, pack
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.reward import RewardModel
from kfp_rlhf.trainer.models.value import ValueModel
from kfp_rlhf.trainer.parallel import Strategy


def logprobs(
    model: LanguageModel, examples: Sequence[Example], strategy: Strategy, temperature: float | None = None
) -> list[Tensor]:
    """For each example, the log-probability of each of its targets. With a temperature, it is the sampler's."""
    return _at_targets(model, lambda batch: model(batch, temperature).logprobs, examples, strategy)


def values(model: ValueModel, examples: Sequence[Example], strategy: Strategy) -> list[Tensor]:
    """For each example, the value before each of its targets."""
    return _at_targets(model, model, examples, strategy)


def raw_scores(model: RewardModel, comparisons: Sequence[Comparison], strategy: Strategy) -> list[list[float]]:
    """For each comparison, the score of each of its replies."""

    def split(some: list[Comparison]) -> list[list[float]]:
        scores = model(pack(some, strategy.device)).split([len(comparison.replies) for comparison in some])
        # Equal replies tie exactly, whatever rounding their places in the batch bring.
        return [
            [own[comparison.replies.index(reply)].item() for reply in comparison.replies]
            for comparison, own in zip(some, scores, strict=True)
        ]

    return strategy.map(model, split, comparisons)


def _at_targets(
    model: Network, compute: Callable[[Batch], Tensor], examples: Sequence[Example], strategy: Strategy
) -> list[Tensor]:
    def split(some: list[Example]) -> list[Tensor]:
        outputs = compute(pack(some, strategy.device)).cpu()
        return [part.clone() for part in outputs.split([example.targets for example in some])]

    return strategy.map(model, split, examples)
