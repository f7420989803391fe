"""Compare a candidate with a baseline on held-out prompts."""

from typing import Annotated

from pydantic import Field

from kfp_rlhf.trainer.config.base import ArtifactType, Input, Uri
from kfp_rlhf.trainer.config.declaration import Metrics, Phase, with_interval
from kfp_rlhf.trainer.config.kinds import INSTRUCTIONS, PROMPTS
from kfp_rlhf.trainer.config.promotion_gate import PromotionGateSettings
from kfp_rlhf.trainer.config.rollout import RolloutSettings


class EvaluateSettings(PromotionGateSettings, RolloutSettings):
    stage = "evaluate"
    function = "kfp_rlhf.trainer.stages.evaluate:evaluate"
    phase = Phase.EVALUATION
    makes = ArtifactType.EVALUATION
    version = 3

    baseline: Annotated[Uri, Input(ArtifactType.POLICY, defaults_to_production=True)]
    """The model to beat."""
    base: Annotated[Uri | None, Input(ArtifactType.POLICY)] = None
    """A model that the candidate must also hold its ground against. By default the one that its line began with."""
    judge: Annotated[Uri, Input(ArtifactType.REWARD, label="judge_label", takes_function=True)]
    """What scores both sides: a reward model, any sequence classifier, or a Python function as FILE.py:NAME."""
    judge_label: str | None = None
    """A classifier's class of good replies, whose log-odds are the score, or `not:CLASS` for a class of bad ones."""
    heldout_fraction: float = Field(0.0, ge=0, lt=1)
    """Evaluate on this held-out share of a raw file; 0 takes the whole file. A prepared artifact keeps its split."""
    max_prompts: int | None = Field(None, ge=1)
    """Evaluate on a seeded sample of at most this many prompts, in which each slice has some."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its reply, within the model's limit. By default 2,048, or what the data needs."""
    max_new_tokens: int | None = Field(None, ge=1)  # type: ignore[assignment]
    """The most tokens in a reply. By default 512, or twice the longest held-out reply, as far as max_length allows."""
    temperature: float | None = Field(None, gt=0)  # type: ignore[assignment]
    """By default that of each model's generation_config.json, or else 0.7. The file's other options always apply."""

    def kinds(self) -> tuple[str, ...]:
        return (PROMPTS,) if self.max_loss_increase is None else (PROMPTS, INSTRUCTIONS)

    @classmethod
    def headline(cls, metrics: Metrics) -> str:
        if not metrics["prompts"]:
            return "no prompts that training did not see; not passed"
        verdict = "passed" if metrics["passed"] else "not passed"
        return f"win rate {with_interval(metrics, 'win_rate')} on {metrics['prompts']} prompts; {verdict}"
