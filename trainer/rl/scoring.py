"""Running a model over sequences without learning: log-probabilities, values, and a judge's scores."""

from collections.abc import Callable, Sequence
from typing import Self

from torch import Tensor

from kfp_rlhf.trainer.data import templates
from kfp_rlhf.trainer.data.batch import Batch, pack
from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.data.samples import Comparison, Example
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import Calibration, RewardModel, require_trained_head
from kfp_rlhf.trainer.models.source import ModelSource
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


def open_judge(source: ModelSource, max_length: int, chat_template: str = "auto") -> Pretrained:
    """A classifier from elsewhere has no chat template, and was trained on bare text."""
    return require_trained_head(Pretrained(source, max_length, chat_template, fallback_template=templates.PLAIN))


class Judge:
    """A trained reward model. It always reads text, through its own tokenizer and template, never a policy's ids."""

    def __init__(self, model: RewardModel, renderer: Renderer, strategy: Strategy) -> None:
        self.model = strategy.frozen(model)
        self.calibration = Calibration.of(model.model.config)
        self.renderer = renderer
        self.strategy = strategy

    @classmethod
    def load(cls, pretrained: Pretrained, strategy: Strategy) -> Self:
        return cls(RewardModel.load(pretrained), pretrained.renderer, strategy)

    def compare(self, prompts: Sequence[Conversation], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        """The calibrated scores of each prompt's replies."""
        comparisons = [self.renderer.comparison(*row) for row in zip(prompts, replies, strict=True)]
        return [list(map(self.calibration, scores)) for scores in raw_scores(self.model, comparisons, self.strategy)]
