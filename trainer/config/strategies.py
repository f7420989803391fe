"""What each strategy spreads over the ranks. Settings and the memory estimate read this without importing torch."""

import enum
from typing import TYPE_CHECKING, Literal, NamedTuple


class Sharding(enum.IntEnum):
    """ZeRO's stages. Each also shards what the one before does."""

    NOTHING = 0
    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3


class StrategySpec(NamedTuple):
    engine: str  # Its class in `trainer.parallel`.
    sharding: Sharding
    offload: bool = False  # Whether the shards live in host memory.


class GroupShape(NamedTuple):
    """The Ray workers that hold a role."""

    nodes: int
    per_node: int
    strategy: str

    @property
    def size(self) -> int:
        return self.nodes * self.per_node


class Execution(NamedTuple):
    """How a strategy is to run a stage's models."""

    spec: StrategySpec
    use_kernels: bool | None = False
    offload_frozen: bool = False
    cuda_mem_frac: float | None = None


GEMINI = "colossal.gemini.Gemini"
STRATEGIES: dict[str, StrategySpec] = {
    "ddp": StrategySpec("ddp.Replicated", Sharding.NOTHING),
    "naive": StrategySpec("ddp.Replicated", Sharding.NOTHING),
    "fsdp": StrategySpec("fsdp.FullySharded", Sharding.WEIGHTS),
    "fsdp_cpu": StrategySpec("fsdp.FullySharded", Sharding.WEIGHTS, offload=True),
    "colossalai_zero1": StrategySpec("colossal.zero.Zero", Sharding.OPTIMIZER),
    "colossalai_zero1_cpu": StrategySpec("colossal.zero.Zero", Sharding.OPTIMIZER, offload=True),
    "colossalai_zero2": StrategySpec("colossal.zero.Zero", Sharding.GRADIENTS),
    "colossalai_zero2_cpu": StrategySpec("colossal.zero.Zero", Sharding.GRADIENTS, offload=True),
    "colossalai_gemini": StrategySpec(GEMINI, Sharding.WEIGHTS),
    "colossalai_gemini_cpu": StrategySpec(GEMINI, Sharding.WEIGHTS, offload=True),
}
if TYPE_CHECKING:
    StrategyName = str
else:
    StrategyName = Literal[*STRATEGIES]
