"""A placement group for each role, or an error that says what the cluster lacks."""

from collections.abc import Mapping
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group

from kfp_rlhf.trainer.config.on_policy import require_capacity
from kfp_rlhf.trainer.config.strategies import GroupShape
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.log import log

_SECONDS_IN_SILENCE, _SECONDS_TO_WAIT = 5, 600


class Placement(NamedTuple):
    resource: str  # Each worker takes one of it.
    places: dict[str, PlacementGroup]  # One bundle for each of a group's nodes. Bundles may share a machine.


def reserve(groups: Mapping[str, GroupShape]) -> Placement:
    machines = [machine["Resources"] for machine in ray.nodes() if machine["Alive"]]
    resource = "GPU" if any(machine.get("GPU") for machine in machines) else "CPU"
    require_capacity(groups, resource, [int(machine.get(resource, 0)) for machine in machines])
    places = {
        role: placement_group([{resource: shape.per_node}] * shape.nodes, strategy="PACK")
        for role, shape in groups.items()
    }
    if waiting := _unplaced(places, _SECONDS_IN_SILENCE):
        log.info(f"Waiting for other work to free the {resource}s for: {waiting}.")
        if waiting := _unplaced(places, _SECONDS_TO_WAIT):
            raise RlhfError(
                f"After {_SECONDS_TO_WAIT} seconds, other work on the Ray cluster still holds the {resource}s for: "
                f"{waiting}. Run the same command when they are free."
            )
    return Placement(resource, places)


def _unplaced(places: Mapping[str, PlacementGroup], seconds: float) -> str:
    ready = {role: place.ready() for role, place in places.items()}
    _, pending = ray.wait(list(ready.values()), num_returns=len(ready), timeout=seconds)
    return ", ".join(role for role, reference in ready.items() if reference in pending)
