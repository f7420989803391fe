"""A reward model or a classifier as a reward."""

import contextlib
from collections.abc import Sequence

from kfp_rlhf.trainer.data import Comparison, Conversation, PromptRow
from kfp_rlhf.trainer.data.answers import Answer, as_text
from kfp_rlhf.trainer.data.records import tools_of
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import Calibration, RewardModel
from kfp_rlhf.trainer.parallel import Strategy
from kfp_rlhf.trainer.parallel.scoring import raw_scores

_MOST_CHARACTERS = 128  # For each token that is kept. The tokenizer would take gigabytes for a text of megabytes.


class ModelReward:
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

    def score(self, prompts: Sequence[PromptRow], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        comparisons = [self._render(row.messages, texts) for row, texts in zip(prompts, replies, strict=True)]
        raw = raw_scores(self.model, comparisons, self.strategy)
        return [list(map(self.calibration.apply, scores)) for scores in raw]

    def _render(self, prompt: Conversation, replies: Sequence[str]) -> Comparison:
        """Truncates the prompt before the reply, or the end of a reply would not be scored."""
        renderer, tokenizer = self.pretrained.renderer, self.pretrained.tokenizer
        if self.pretrained.has_template:
            with contextlib.suppress(InputError):
                return self._templated(prompt, replies)
            # A judge's template need not know tools, or a system turn.
            return self._templated(renderer.expressible(prompt), [str(each) for each in replies])
        # It was trained on bare text, as its own tokenizer gives it.
        turns = [Answer.of(turn) for turn in (as_text(prompt) if tools_of(prompt) else prompt)]
        texts = [self.separator.join([*turns, reply])[-_MOST_CHARACTERS * renderer.max_length :] for reply in replies]
        tokenizer.truncation_side = "left"
        encoded = tokenizer(texts, truncation=True, max_length=renderer.max_length, split_special_tokens=True)
        return self.model.as_transformers_reads(encoded.input_ids)

    def _templated(self, prompt: Conversation, replies: Sequence[str]) -> Comparison:
        renderer = self.pretrained.renderer
        if hasattr(self.pretrained.config, "reward_calibration"):
            return renderer.comparison(prompt, replies, prompt_share=0)
        # A model from elsewhere was trained on all that its template writes, and not only up to the stop token.
        return self.model.as_transformers_reads([renderer.whole(prompt, reply) for reply in replies])
