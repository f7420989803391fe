"""The settings of PPO."""

import re
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from kfp_rlhf.trainer.config.base import Settings, Uri, Use
from kfp_rlhf.trainer.config.common import LearningRate, TrainSettings, default_lr
from kfp_rlhf.trainer.config.rollout import OnPolicySettings
from kfp_rlhf.trainer.config.strategies import StrategyName

# Each role, and the word for it in the names of settings.
ROLES = {"actor": "actor", "critic": "critic", "reference": "initial", "reward_model": "reward"}


class GroupShape(NamedTuple):
    """The Ray workers that hold a role."""

    nodes: int
    per_node: int
    strategy: StrategyName

    @property
    def size(self) -> int:
        return self.nodes * self.per_node


class RaySettings(Settings):
    """Where PPO's roles live."""

    placement: Annotated[Literal["colocated", "ray"], Use.PLACEMENT] = "colocated"
    """`colocated` puts all four roles in every process. `ray` gives each role its own group of Ray workers."""
    ray_address: Annotated[str | None, Use.PLACEMENT] = None
    """A Ray cluster to join: its head's HOST:PORT, or `auto` on one of its nodes. By default Ray is started."""
    num_actor_nodes: Annotated[int, Use.PLACEMENT] = Field(1, ge=1)
    """On Ray, the nodes in the actor's group."""
    num_critic_nodes: Annotated[int, Use.PLACEMENT] = Field(1, ge=1)
    """On Ray, the nodes in the critic's group."""
    num_initial_nodes: Annotated[int, Use.PLACEMENT] = Field(1, ge=0)
    """On Ray, the nodes in the reference's group. With LoRA it may be 0: the actor then stands in, its adapter off."""
    num_reward_nodes: Annotated[int, Use.PLACEMENT] = Field(1, ge=1)
    """On Ray, the nodes in the reward model's group."""
    num_gpus_per_node: Annotated[int, Use.PLACEMENT] = Field(1, ge=1)
    """On Ray, a group's workers on each of its nodes. Each takes a GPU, or a CPU in a cluster that has no GPU."""
    critic_strategy: Annotated[StrategyName | None, Use.PLACEMENT] = None
    """On Ray, the strategy of the critic's group. By default the actor's, which is `strategy`."""
    initial_strategy: Annotated[StrategyName | None, Use.PLACEMENT] = None
    """On Ray, the strategy of the reference's group. By default the actor's."""
    reward_strategy: Annotated[StrategyName | None, Use.PLACEMENT] = None
    """On Ray, the strategy of the reward model's group. By default the actor's."""

    @field_validator("ray_address")
    @classmethod
    def _names_a_head(cls, address: str | None) -> str | None:
        match = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address or "auto")
        if address == "" or not match or not 0 < int(match[1] or 1) < 2**16:
            raise ValueError("it should be `auto`, or the HOST:PORT that `ray start --head` prints, with no scheme")
        return address

    @model_validator(mode="after")
    def _ray_is_asked_for(self) -> Self:
        for name, field in RaySettings.model_fields.items():
            if self.placement != "ray" and getattr(self, name) != field.default:
                raise ValueError(f"{name} applies only on Ray. Set placement to `ray`, or leave {name} out")
        return self


class PpoSettings(RaySettings, OnPolicySettings, TrainSettings):
    """Optimise a policy against a reward model with PPO."""

    stage: ClassVar[str] = "ppo"
    version: ClassVar[int] = 2

    reward_model: Annotated[Uri, Use.MODEL]
    """The model that scores replies: a `reward` artifact, or another sequence classifier."""
    reward_label: str | None = None
    """A classifier's class of good replies, whose log-odds are the score, or `not:CLASS` for a class of bad ones."""
    critic_model: Annotated[Uri | None, Use.MODEL] = None
    """Where the critic starts: else from a decoder reward model with the policy's tokenizer, else from the policy."""
    rollout_size: int = Field(64, ge=1)
    """Prompts in an iteration. A step is one iteration."""
    batch_size: int = Field(16, ge=1)
    """Replies in a minibatch, over all processes."""
    ppo_epochs: int = Field(2, ge=1)
    """Passes over each rollout."""
    lr: Annotated[LearningRate, default_lr(full=1e-5, lora=1e-4)] = Field(None, validate_default=True)
    """The actor's peak learning rate. By default 1e-5, or 1e-4 with `lora_rank`."""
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

    @model_validator(mode="after")
    def _groups_can_hold_their_roles(self) -> Self:
        if self.num_initial_nodes == 0 and not self.lora_rank:
            raise ValueError("num_initial_nodes is 0, but the actor can stand in for the reference only with lora_rank")
        for role, shape in self.groups().items():
            if shape.strategy == "naive" and shape.size > 1:
                raise ValueError(f"the strategy `naive` runs one process, but the {role} group has {shape.size}")
        return self

    def groups(self) -> dict[str, GroupShape]:
        """Each role that has Ray workers of its own. There is none when the roles are colocated."""
        values = dict(self)
        return {
            role: GroupShape(nodes, self.num_gpus_per_node, values.get(f"{word}_strategy") or self.strategy)
            for role, word in ROLES.items()
            if self.placement == "ray" and (nodes := values[f"num_{word}_nodes"])
        }

    def strategies(self) -> set[StrategyName]:
        return {self.strategy, *(shape.strategy for shape in self.groups().values())}

    def kinds(self) -> tuple[str, ...]:
        return ("prompts", "instructions") if self.ptx_coef else ("prompts",)
