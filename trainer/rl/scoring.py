"""Running a model over sequences without learning: log-probabilities, values and raw scores."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kfp_rlhf.trainer.data.batch import Batch, pack
from kfp_rlhf.trainer.data.samples import Comparison, Example
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.reward import RewardModel
from kfp_rlhf.trainer.parallel import Strategy


def at_targets(compute: Callable[[Batch], Tensor], examples: Sequence[Example], strategy: Strategy) -> list[Tensor]:
    """For each example, a figure at each of its targets."""

    def split(some: list[Example]) -> list[Tensor]:
        figures = compute(pack(some, strategy.device)).cpu()
        return [part.clone() for part in figures.split([example.targets for example in some])]

    return strategy.map(split, examples)


def logprobs(
    model: LanguageModel, examples: Sequence[Example], strategy: Strategy, temperature: float = 1.0
) -> list[Tensor]:
    return at_targets(lambda batch: model(batch, temperature).logprobs, examples, strategy)


def raw_scores(model: RewardModel, comparisons: Sequence[Comparison], strategy: Strategy) -> list[list[float]]:
    """For each comparison, the score of each of its replies."""

    def split(some: list[Comparison]) -> list[list[float]]:
        scores = model(pack(some, strategy.device)).split([len(comparison.replies) for comparison in some])
        # Equal replies tie exactly, whatever rounding their places in the batch bring.
        return [
            [own[comparison.replies.index(reply)].item() for reply in comparison.replies]
            for comparison, own in zip(some, scores, strict=True)
        ]

    return strategy.map(split, comparisons)
