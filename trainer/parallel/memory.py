"""How much memory a process needs for a model and its optimizer. `benchmarks/memory.py` measures the same."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from kfp_rlhf.trainer.config import Mesh, Sharding, StrategySpec
from kfp_rlhf.trainer.config.strategies import GEMINI
from kfp_rlhf.trainer.models.four_bit import quantizable
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.towers import text_body

_FOUR_BIT_BYTES = 0.5 + 1 / 64  # A weight, and its share of a block's scale.


class ParameterCount(NamedTuple):
    """A model's parameters, by how they are kept."""

    trained: float
    frozen_projections: float  # These are kept in the type that is computed in.
    frozen_others: float
    four_bit: float = 0


class Memory(NamedTuple):
    """Bytes in one process."""

    device: float = 0
    host: float = 0  # What is offloaded.


def state_memory(
    parameters: ParameterCount, spec: StrategySpec, ranks: int, half: bool, offload_frozen: bool = False
) -> Memory:
    """Weights, gradients and AdamW's state, just before an update. Activations and the KV cache come on top."""
    working = 2 if half or spec.engine == GEMINI else 4
    boosted, sharded = spec.engine.startswith("colossal"), spec.sharding == Sharding.WEIGHTS
    frozen = working * parameters.frozen_projections + 4 * parameters.frozen_others
    if boosted and (parameters.trained or sharded):  # A plugin rounds all that it wraps.
        frozen = working * (parameters.frozen_projections + parameters.frozen_others)
    frozen += _FOUR_BIT_BYTES * parameters.four_bit

    if not parameters.trained:
        held = frozen / ranks if sharded else frozen
        return Memory(host=held) if offload_frozen or (sharded and spec.offload) else Memory(held)

    def share(stage: Sharding) -> float:
        return parameters.trained / ranks if spec.sharding >= stage else parameters.trained

    # ColossalAI keeps fp32 master weights beside working ones. PyTorch's engines update the weights themselves.
    optimizer = (12 if boosted else 8) * share(Sharding.OPTIMIZER)
    kept = working if boosted else 4
    model = kept * (share(Sharding.WEIGHTS) + share(Sharding.GRADIENTS))
    if sharded and not boosted:  # Gemini leaves frozen weights whole.
        model, frozen = model + frozen / ranks, 0
    if not spec.offload:
        return Memory(frozen + model + optimizer)
    return Memory(frozen, model + optimizer) if sharded else Memory(frozen + model, optimizer)


def mesh_memory(experts: ParameterCount, others: ParameterCount, mesh: Mesh, zero_stage: int, half: bool) -> Memory:
    """`state_memory` under one of the moe stage's plugins, whose pipeline stages hold about equal parts."""

    def held(parameters: ParameterCount, parts: int, copies: int) -> float:
        trained = 4 + sum(size / copies if zero_stage >= stage else size for stage, size in ((1, 8), (2, 4)))
        frozen = (2 if half else 4) * parameters.frozen_projections + 4 * parameters.frozen_others
        return (trained * parameters.trained + frozen) / parts

    return Memory(held(experts, mesh.pp * mesh.ep, mesh.dp) + held(others, mesh.pp, mesh.dp * mesh.ep))


def count_parameters(network: Network, among: Collection[Tensor] | None = None) -> ParameterCount:
    weights, projections = network.parameters() if among is None else among, network.projections()
    layers = quantizable(text_body(network.model)) if network.four_bit else []
    packed: set[Tensor] = {layer.get_parameter("weight") for _, layer in layers}
    sizes = [(w.numel(), w.requires_grad, w in projections) for w in weights if w not in packed]
    return ParameterCount(
        trained=sum(size for size, trained, _ in sizes if trained),
        frozen_projections=sum(size for size, trained, projects in sizes if not trained and projects),
        frozen_others=sum(size for size, trained, projects in sizes if not trained and not projects),
        four_bit=sum(weight.numel() for weight in packed),
    )
