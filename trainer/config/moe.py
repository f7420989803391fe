"""The settings of mixture-of-experts fine-tuning."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kfp_rlhf.trainer.config.base import Use
from kfp_rlhf.trainer.config.common import MICRO_BATCH_TOKENS
from kfp_rlhf.trainer.config.strategies import Layout, Sharding
from kfp_rlhf.trainer.config.supervised import SftSettings

Plugin = Literal["ep", "ep_zero", "hybrid"]
Size = Annotated[int | None, Field(ge=1), Use.PLACEMENT]

_OF_ONE_PLUGIN = {"extra_dp_size": "ep_zero", "pp_size": "hybrid", "dp_size": "hybrid"}
_OF_ANY_PLUGIN = ("ep_size", "zero_stage", "microbatch_size", "load_balance", "comm_overlap", "hierarchical_alltoall")


class MoeSettings(SftSettings):
    """Fine-tune a mixture-of-experts model. A dense model is first turned into one."""

    stage: ClassVar[str] = "moe"
    version: ClassVar[int] = 2

    num_experts: int | None = Field(None, ge=2)
    """Experts to copy a dense model's MLP into. By default 4. A mixture of experts keeps its own number."""
    top_k: int | None = Field(None, ge=1)
    """Experts that each token visits. By default 2, or a mixture of experts' own number."""
    router_aux_loss_factor: float = Field(0.01, ge=0)
    """The weight of the balance loss."""
    router_z_loss_factor: float = Field(1e-4, ge=0)
    """The weight of the z-loss on the routers' logits."""
    z_loss_factor: float = Field(1e-4, ge=0)
    """The weight of the z-loss on the output logits."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each target's probability that is spread over the vocabulary."""
    capacity_factor: float | None = Field(None, gt=0)
    """For OpenMoE in one process: drop tokens as the original did, which trained at 1.25. Unset, none is dropped."""

    plugin: Annotated[Plugin | None, Use.PLACEMENT] = None
    """Spreads the experts over the processes, in place of `strategy`. By default `ep` if an option below is given."""
    ep_size: Size = None
    """Processes that share one copy of a layer's experts. By default all that the other sizes leave."""
    extra_dp_size: Size = None
    """For `ep_zero`: copies of each expert. By default as many as `ep_size` leaves room for."""
    zero_stage: Annotated[int, Use.PLACEMENT] = Field(1, ge=0, le=2)
    """What the processes that hold a copy of a weight shard: nothing, the optimizer's state, or the gradient too."""
    pp_size: Size = None
    """For `hybrid`: stages of the pipeline. By default 2."""
    dp_size: Size = None
    """For `hybrid`: copies of each expert. By default as many as the other sizes leave room for."""
    microbatch_size: Size = None
    """The most sequences in one pass. A pipeline needs several passes a step to keep its stages busy."""
    load_balance: Annotated[bool, Use.PLACEMENT] = False
    """Move experts between processes, with their optimizer state, to even the load. It does not change the result."""
    load_balance_interval: Annotated[int, Use.PLACEMENT] = Field(100, ge=1)
    """Steps between balancings. The first comes after a run's first step."""
    comm_overlap: Annotated[bool, Use.PLACEMENT] = False
    """Exchange the tokens in chunks, so that some travel while the experts work on others."""
    hierarchical_alltoall: Annotated[bool, Use.PLACEMENT] = False
    """Exchange the tokens inside each node first, so that fewer and larger messages cross between nodes."""

    @model_validator(mode="after")
    def _suits_the_plugin(self) -> Self:
        for name, plugin in _OF_ONE_PLUGIN.items():
            if getattr(self, name) not in (None, 1) and self.plugin != plugin:
                raise ValueError(f"{name} is for the plugin {plugin}. Set plugin to that, or leave {name} unset")
        if self.chosen_plugin and self.strategy != "ddp":
            raise ValueError(f"The plugin {self.chosen_plugin} takes the place of a strategy. Leave strategy unset")
        if self.chosen_plugin and self.capacity_factor:
            raise ValueError(f"The plugin {self.chosen_plugin} drops no token. Leave capacity_factor unset")
        return self

    @property
    def chosen_plugin(self) -> Plugin | None:
        implied = any(getattr(self, name) != MoeSettings.model_fields[name].default for name in _OF_ANY_PLUGIN)
        return self.plugin or ("ep" if implied else None)

    @property
    def stages(self) -> int:
        return self.pp_size or (2 if self.plugin == "hybrid" else 1)

    def plugin_layout(self) -> Layout | None:
        engine = "experts.pipeline.Pipelined" if self.stages > 1 else "experts.engine.ExpertParallel"
        return Layout(engine, Sharding(self.zero_stage)) if self.chosen_plugin else None

    def fingerprinted(self) -> dict[str, Any]:
        # Which tokens are dropped depends on how a step is cut into passes.
        passes = {"micro_batch_tokens": self.micro_batch_tokens or MICRO_BATCH_TOKENS} if self.capacity_factor else {}
        return super().fingerprinted() | passes
