"""What scores a reply: a reward model or a user's function. An LLM judge compares two. This module imports no torch."""

from collections.abc import Sequence
from typing import Protocol

from kfp_rlhf.trainer.data import PromptRow


class Reward(Protocol):
    def score(self, prompts: Sequence[PromptRow], replies: Sequence[Sequence[str]]) -> list[list[float]]:
        """The scores of each prompt's replies. It reads text, and never a policy's ids. A reply may be an `Answer`.

        All ranks pass the same prompts and replies, and get all the scores.
        """
