"""A role's group of Ray workers: its reserved resources, and calls to it, which end if any worker fails."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kfp_rlhf.trainer.config.on_policy import require_capacity
from kfp_rlhf.trainer.config.strategies import GroupShape
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.rl.on_ray.worker import Worker

_SECONDS_IN_SILENCE, _SECONDS_TO_WAIT = 5, 600
_SECONDS_TO_NOTICE_A_DEATH = 2


class Placement(NamedTuple):
    resource: str  # Each worker takes one of it.
    places: dict[str, PlacementGroup]  # One bundle for each of a group's nodes. Bundles may share a machine.


class Promise(dict["ray.ObjectRef[Any]", str]):
    """A call that is under way. It maps each rank's future answer, in order, to that worker's name."""


class Group:
    def __init__(self, role: str, shape: GroupShape, placement: Placement) -> None:
        remote = ray.remote(  # type: ignore[call-overload]  # Its types lack the last two options.
            num_cpus=int(placement.resource == "CPU"),
            num_gpus=int(placement.resource == "GPU"),
            concurrency_groups={"beside": 2},
            # Or a checkpoint would queue behind a call that waits for its rollout. The driver waits where order counts.
            allow_out_of_order_execution=True,
        )(Worker)
        self.workers = {
            f"{role} {rank}": remote.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement.places[role], rank // shape.per_node)
            ).remote(rank, shape.size)
            for rank in range(shape.size)
        }
        self.life = self.ask("live")

    def ask(self, method: str, *arguments: Any, first_only: bool = False) -> Promise:
        """Every argument goes by reference: it is stored once for all ranks. A promise's value skips the driver."""
        references = [next(iter(each)) if isinstance(each, Promise) else ray.put(each) for each in arguments]
        workers = list(self.workers.items())[: 1 if first_only else None]
        return Promise({getattr(worker, method).remote(*references): name for name, worker in workers})

    def run(self, method: str, *arguments: Any, first_only: bool = False) -> list[Any]:
        """Asks, and waits for each rank's answer."""
        return wait([self.ask(method, *arguments, first_only=first_only)], [self])[0]


def wait(promises: Sequence[Promise], watched: Iterable[Group]) -> list[list[Any]]:
    """Each promise's answers, by rank. The first failure ends the wait, and so does a death in a watched group."""
    pending = {answer: name for promise in promises for answer, name in promise.items()}
    lives = {answer: name for group in watched for answer, name in group.life.items()}
    values = {}
    while pending:
        [done], _ = ray.wait([*lives, *pending])
        try:
            values[done] = ray.get(done)
        except RayError as error:
            # The cause holds the worker's own traceback.
            raise _explained(error, (lives | pending)[done], lives) from error
        del pending[done]
    return [[values[answer] for answer in promise] for promise in promises]


def _explained(error: RayError, worker: str, lives: Mapping["ray.ObjectRef[Any]", str]) -> BaseException:
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return InputError(
            f"The Ray worker {worker} could not start: {str(error).strip().splitlines()[-1]}. "
            "Install the same version of kfp-rlhf on every node."
        )
    if isinstance(error, RayTaskError) and isinstance(error.cause, RlhfError):
        return error.cause
    # A worker's peers may miss it before Ray does.
    dead, _ = ray.wait(list(lives), timeout=_SECONDS_TO_NOTICE_A_DEATH)
    if isinstance(error, RayTaskError) and not dead:
        return error.cause
    return RlhfError(
        f"The Ray worker {lives[dead[0]] if dead else worker} died, perhaps for lack of memory or with its node. "
        "The same command resumes."
    )


def reserve(groups: Mapping[str, GroupShape]) -> Placement:
    """Reserves a placement group for each role, or says what the cluster lacks."""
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
