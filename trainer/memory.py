"""How much memory a process needs for a model and its optimizer. `benchmarks/memory.py` measures the same."""

from typing import NamedTuple

from kfp_rlhf.trainer.config.mesh import Mesh
from kfp_rlhf.trainer.config.strategies import GEMINI, Layout, Sharding


class Census(NamedTuple):
    """A model's parameters, by how they are kept."""

    trained: float
    frozen_projections: float  # These are kept in the type that is computed in.
    frozen_others: float


class Memory(NamedTuple):
    """Bytes in one process."""

    device: float = 0
    host: float = 0  # What is offloaded.


def state_memory(census: Census, layout: Layout, ranks: int, half: bool, offload_frozen: bool = False) -> Memory:
    """Weights, gradients and AdamW's state, just before an update. Activations and the KV cache come on top."""
    working = 2 if half or layout.engine == GEMINI else 4
    boosted, sharded = layout.engine.startswith("colossal"), layout.sharding == Sharding.WEIGHTS
    frozen = working * census.frozen_projections + 4 * census.frozen_others
    if boosted and (census.trained or sharded):  # A plugin rounds all that it wraps.
        frozen = working * (census.frozen_projections + census.frozen_others)

    if not census.trained:
        held = frozen / ranks if sharded else frozen
        return Memory(host=held) if offload_frozen or (sharded and layout.offload) else Memory(held)

    def share(stage: Sharding) -> float:
        return census.trained / ranks if layout.sharding >= stage else census.trained

    # ColossalAI keeps fp32 master weights beside working ones. PyTorch's engines update the weights themselves.
    optimizer = (12 if boosted else 8) * share(Sharding.OPTIMIZER)
    kept = working if boosted else 4
    model = kept * (share(Sharding.WEIGHTS) + share(Sharding.GRADIENTS))
    if sharded and not boosted:  # Gemini leaves frozen weights whole.
        model, frozen = model + frozen / ranks, 0
    if not layout.offload:
        return Memory(frozen + model + optimizer)
    return Memory(frozen, model + optimizer) if sharded else Memory(frozen + model, optimizer)


def mesh_memory(experts: Census, others: Census, mesh: Mesh, zero_stage: int, half: bool) -> Memory:
    """The same under one of the moe stage's plugins, whose pipeline stages hold about equal parts."""

    def held(census: Census, parts: int, copies: int) -> float:
        trained = 4 + sum(size / copies if zero_stage >= stage else size for stage, size in ((1, 8), (2, 4)))
        frozen = (2 if half else 4) * census.frozen_projections + 4 * census.frozen_others
        return (trained * census.trained + frozen) / parts

    return Memory(held(experts, mesh.pp * mesh.ep, mesh.dp) + held(others, mesh.pp, mesh.dp * mesh.ep))
