"""What scores a reply. A judge always reads text, and never a policy's ids."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.data.samples import Comparison
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import Calibration, RewardModel, scored_class
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel import Strategy
from kfp_rlhf.trainer.rl.function_judge import Score, load_function
from kfp_rlhf.trainer.rl.scoring import raw_scores


class Judge(Protocol):
    def compare(self, prompts: Sequence[Conversation], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        """The scores of each prompt's replies."""


def open_judge(
    source: ModelSource, max_length: int, label: str | None = None, plain: bool = False
) -> Callable[[Strategy], Judge]:
    """Checks a judge of either kind now, and returns a function that loads it."""
    if source.function:
        return functools.partial(FunctionJudge, load_function(source))
    pretrained = Pretrained(source, max_length)
    scored_class(pretrained, label)
    return functools.partial(ModelJudge, pretrained, label=label, plain=plain)


class ModelJudge:
    """A trained reward model or classifier, with its own tokenizer, template and calibration.

    `plain` says that replies continue their prompts' text, which matters to a classifier that has no template.
    """

    def __init__(
        self, pretrained: Pretrained, strategy: Strategy, label: str | None = None, plain: bool = False
    ) -> None:
        model = RewardModel.load(pretrained, label)
        self.model, self.calibration = strategy.frozen(model), Calibration.of(pretrained.config, model.scored.sign)
        self.pretrained, self.strategy = pretrained, strategy
        self.separator = "" if plain else "\n\n"

    def compare(self, prompts: Sequence[Conversation], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        comparisons = [self._render(prompt, texts) for prompt, texts in zip(prompts, replies, strict=True)]
        raw = raw_scores(self.model, comparisons, self.strategy)
        return [list(map(self.calibration.apply, scores)) for scores in raw]

    def _render(self, prompt: Conversation, replies: Sequence[str]) -> Comparison:
        """The prompt gives way first, or the end of a reply would go unjudged."""
        renderer, tokenizer = self.pretrained.renderer, self.pretrained.tokenizer
        if self.pretrained.has_template:
            return renderer.comparison(prompt, replies, prompt_share=0)
        # It was trained on bare text, as its own tokenizer gives it.
        texts = [self.separator.join([*(turn["content"] for turn in prompt), reply]) for reply in replies]
        tokenizer.truncation_side = "left"
        encoded = tokenizer(texts, truncation=True, max_length=renderer.max_length, split_special_tokens=True)
        return Comparison([], encoded.input_ids)


class FunctionJudge:
    """A user's function. The ranks share the calls."""

    def __init__(self, score: Score, strategy: Strategy) -> None:
        self.score, self.world = score, strategy.world

    def compare(self, prompts: Sequence[Conversation], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        mine = self.world.share([1] * len(prompts))
        return self.world.collect({row: [self.score(prompts[row], text) for text in replies[row]] for row in mine})
