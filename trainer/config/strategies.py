"""What each strategy spreads over the ranks. Settings and the memory estimate read this without importing torch."""

import enum
from typing import Literal, NamedTuple

StrategyName = Literal[
    "ddp",
    "naive",
    "fsdp",
    "fsdp_cpu",
    "colossalai_zero1",
    "colossalai_zero1_cpu",
    "colossalai_zero2",
    "colossalai_zero2_cpu",
    "colossalai_gemini",
    "colossalai_gemini_cpu",
]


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


GEMINI = "colossal.gemini.Gemini"
STRATEGIES: dict[StrategyName, Layout] = {
    "ddp": Layout("ddp.Replicated", Sharding.NOTHING),
    "naive": Layout("ddp.Replicated", Sharding.NOTHING),
    "fsdp": Layout("fsdp.FullySharded", Sharding.WEIGHTS),
    "fsdp_cpu": Layout("fsdp.FullySharded", Sharding.WEIGHTS, offload=True),
    "colossalai_zero1": Layout("colossal.zero.Zero", Sharding.OPTIMIZER),
    "colossalai_zero1_cpu": Layout("colossal.zero.Zero", Sharding.OPTIMIZER, offload=True),
    "colossalai_zero2": Layout("colossal.zero.Zero", Sharding.GRADIENTS),
    "colossalai_zero2_cpu": Layout("colossal.zero.Zero", Sharding.GRADIENTS, offload=True),
    "colossalai_gemini": Layout(GEMINI, Sharding.WEIGHTS),
    "colossalai_gemini_cpu": Layout(GEMINI, Sharding.WEIGHTS, offload=True),
}
