"""What each strategy spreads over the ranks. Settings and the memory estimate read this without importing torch."""

import enum
from typing import Literal, NamedTuple

StrategyName = Literal["ddp", "naive", "fsdp", "fsdp_cpu"]


class Sharding(enum.IntEnum):
    """ZeRO's stages. Each also shards what the one before does."""

    NOTHING = 0
    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3


class Layout(NamedTuple):
    engine: str  # Its class in `trainer.parallel`.
    sharding: Sharding
    offload: bool = False  # Whether the shards live in host memory.


STRATEGIES: dict[StrategyName, Layout] = {
    "ddp": Layout("ddp.Replicated", Sharding.NOTHING),
    "naive": Layout("ddp.Replicated", Sharding.NOTHING),
    "fsdp": Layout("fsdp.FullySharded", Sharding.WEIGHTS),
    "fsdp_cpu": Layout("fsdp.FullySharded", Sharding.WEIGHTS, offload=True),
}
