"""The memory that each stage of a recipe needs in one process, role by role, and whether it has that much."""

import os
from collections.abc import Iterator, Mapping
from typing import cast

from kubernetes.utils import parse_quantity

from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.config import MoeSettings, PpoSettings
from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.memory import Memory
from kfp_rlhf.trainer.models.source import ModelSource


def memory_report(recipe: Recipe, root: str, models: Mapping[str, ModelSource], on_cluster: bool) -> Iterator[str]:
    from kfp_rlhf.trainer.models.estimate import memory_by_role  # It imports torch, so it comes after the other checks.

    requests = recipe.requests(root)

    def origin(model: str) -> tuple[ModelSource, MoeSettings | None]:
        *steps, first = recipe.descent(model)
        return models[first], cast(MoeSettings, requests["moe"].settings) if "moe" in steps else None

    for name, request in requests.items():
        settings, launch = request.settings, request.launch
        if isinstance(settings, TrainSettings) and settings.trust_remote_code:
            yield f"The memory of {name} is not estimated, for a check runs no model's own code."
        elif isinstance(settings, TrainSettings):
            roles = memory_by_role(settings, origin, launch.nodes * launch.nproc, launch.nproc, on_gpus=launch.gpus > 0)
            each = ", ".join(f"{role} {_shown(memory)}" for role, memory in roles.items())
            yield f"{name} keeps this in each process, before activations: {each}."
            here = not on_cluster and not recipe.cluster.keys() & {"nodes", "gpus", "memory"}
            yield from (f"Warning: {name} cannot fit. {why}" for why in _excesses(roles, settings, launch, here))


def _needs(roles: dict[str, Memory], settings: TrainSettings, launch: LaunchSettings) -> tuple[float, float]:
    """The bytes on the fullest device, and in a pod's host memory. Ray's workers count as spread evenly."""
    hosted = {role: need.host if launch.gpus else need.device + need.host for role, need in roles.items()}
    if not isinstance(settings, PpoSettings) or settings.placement != "ray":
        return sum(need.device for need in roles.values()), launch.nproc * sum(hosted.values())
    workers = {} if settings.ray_address else settings.groups()  # Those of a cluster that is joined are in no pod.
    in_all = sum(group.size * hosted[role] for role, group in workers.items())
    return max(need.device for need in roles.values()), in_all / launch.nodes


def _excesses(roles: dict[str, Memory], settings: TrainSettings, launch: LaunchSettings, here: bool) -> Iterator[str]:
    on_device, on_host = _needs(roles, settings, launch)
    remedy = "Use lora_rank, or a strategy that shards over more processes"
    if launch.gpus and launch.gpu_memory:
        room = float(parse_quantity(launch.gpu_memory)) * settings.cuda_mem_frac
        if on_device > room:
            yield f"It needs {_size(on_device)} of a GPU and has {_size(room)}. {remedy}, or one that ends in _cpu."
    if launch.memory and on_host > float(parse_quantity(launch.memory)):
        yield f"It needs {_size(on_host)} in a pod, and memory is {launch.memory}. {remedy}."
    if here and on_host > (room := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        yield f"It needs {_size(on_host)}, and this machine has {_size(room)}. {remedy}."


def _shown(memory: Memory) -> str:
    parts = [_size(memory.device)] * bool(memory.device) + [f"{_size(memory.host)} offloaded"] * bool(memory.host)
    return " and ".join(parts)


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
