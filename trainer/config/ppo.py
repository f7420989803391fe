"""The settings of PPO."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kfp_rlhf.trainer.config.base import Uri, Use
from kfp_rlhf.trainer.config.common import LearningRate, ReplyStageSettings, TrainSettings


class PpoSettings(ReplyStageSettings, TrainSettings):
    """Optimise a policy against a reward model with PPO."""

    stage: ClassVar[str] = "ppo"

    reward_model: Annotated[Uri, Use.MODEL]
    """The model that scores replies: a `reward` artifact, or another sequence classifier."""
    critic_model: Annotated[Uri | None, Use.MODEL] = None
    """Where the critic starts: else from a decoder reward model with the policy's tokenizer, else from the policy."""
    rollout_size: int = Field(64, ge=1)
    """Prompts in an iteration. A step is one iteration."""
    batch_size: int = Field(16, ge=1)
    """Replies in a minibatch, over all processes."""
    ppo_epochs: int = Field(2, ge=1)
    """Passes over each rollout."""
    lr: LearningRate = 1e-5
    """The actor's peak learning rate."""
    critic_lr: LearningRate | None = None
    """The critic's peak learning rate. By default the actor's."""
    kl_coef: float = Field(0.05, ge=0)
    """The weight of the KL penalty, or its first value when `kl_target` is set."""
    kl_target: float | None = Field(None, gt=0)
    """Adapt the penalty's weight, to hold the KL near this many nats a reply."""
    kl_horizon: int = Field(10_000, ge=1)
    """The number of replies over which the adaptive weight responds."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The lambda of generalised advantage estimation."""
    clip_range: float = Field(0.2, gt=0)
    """The policy's probability ratio is clipped to 1 plus or minus this."""
    value_clip_range: float = Field(0.2, gt=0)
    """A value is clipped to its value at rollout time, plus or minus this."""
    no_stop_penalty: float = Field(1.0, ge=0)
    """Taken from the score of a reply that never stops; 0 turns it off."""
    ptx_coef: float = Field(0.0, ge=0)
    """The weight of a language-model loss on the data's instructions, mixed into the actor's loss."""
    offload_inference_models: Annotated[bool, Use.PLACEMENT] = False
    """Keep the reference and the reward model in host memory while the actor and the critic learn."""

    @model_validator(mode="after")
    def _adaptive_weight_can_move(self) -> Self:
        if self.kl_target is not None and self.kl_coef == 0:
            raise ValueError("kl_target adapts kl_coef by a factor, so kl_coef must start above 0")
        return self

    def kinds(self) -> tuple[str, ...]:
        return ("prompts", "instructions") if self.ptx_coef else ("prompts",)
