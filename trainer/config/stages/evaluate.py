"""Compare a candidate with a baseline on held-out prompts."""

from typing import Annotated

from pydantic import Field

from kfp_rlhf.trainer.config.base import ArtifactType, Input, Uri
from kfp_rlhf.trainer.config.declaration import Metrics, Phase, with_interval
from kfp_rlhf.trainer.config.kinds import INSTRUCTIONS, PROMPTS
from kfp_rlhf.trainer.config.rollout import RolloutSettings


class EvaluateSettings(RolloutSettings):
    stage = "evaluate"
    function = "kfp_rlhf.trainer.stages.evaluate:evaluate"
    phase = Phase.EVALUATION
    makes = ArtifactType.EVALUATION

    baseline: Annotated[Uri, Input(ArtifactType.POLICY, defaults_to_production=True)]
    """The model to beat."""
    base: Annotated[Uri | None, Input(ArtifactType.POLICY)] = None
    """A model that the candidate must also not lose to. A recipe that promotes gives its base model."""
    judge: Annotated[Uri, Input(ArtifactType.REWARD, label="judge_label", takes_function=True)]
    """What scores both sides: a reward model, any sequence classifier, or a Python function as FILE.py:NAME."""
    judge_label: str | None = None
    """A classifier's class of good replies, whose log-odds are the score, or `not:CLASS` for a class of bad ones."""
    heldout_fraction: float = Field(0.0, ge=0, lt=1)
    """Evaluate on this held-out share of a raw file; 0 takes the whole file. A prepared artifact keeps its split."""
    max_prompts: int | None = Field(None, ge=1)
    """Evaluate on a seeded sample of at most this many prompts."""
    min_prompts: int = Field(20, ge=1)
    """The candidate fails on fewer prompts than this."""
    min_win_rate: float = Field(0.5, ge=0, le=1)
    """The lower end of the win rate's 95% interval must be above this."""
    max_kl: float | None = Field(None, ge=0)
    """The most KL from the baseline, in nats a reply. Models with different tokenizers have none, and fail."""
    max_length_growth: float | None = Field(1.0, ge=0)
    """The most by which replies may be longer than the baseline's, as a share: 1 is twice as long."""
    min_stop_rate: float = Field(0.0, ge=0, le=1)
    """The least share of replies that stop by themselves."""
    max_stop_rate_drop: float | None = Field(0.1, ge=0, le=1)
    """The most by which that share may be below the baseline's."""
    max_loss_increase: float | None = Field(None, ge=0)
    """The most by which the loss on held-out instructions may be above the baseline's, in nats a token."""

    def kinds(self) -> tuple[str, ...]:
        return (PROMPTS,) if self.max_loss_increase is None else (PROMPTS, INSTRUCTIONS)

    @classmethod
    def headline(cls, metrics: Metrics) -> str:
        if not metrics["prompts"]:
            return "nothing held out; not passed"
        verdict = "passed" if metrics["passed"] else "not passed"
        return f"win rate {with_interval(metrics, 'win_rate')} on {metrics['prompts']} prompts; {verdict}"
