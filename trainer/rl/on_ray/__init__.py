"""PPO's roles, each in its own group of Ray workers. The process that runs the stage drives them, and holds no model.

This module imports neither Ray nor torch.
"""

import os
from collections.abc import Mapping, Sequence

from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.config.ppo import GroupShape
from kfp_rlhf.trainer.errors import InputError


def require_room(groups: Mapping[str, GroupShape], resource: str, machines: Sequence[int]) -> None:
    """`machines` has each one's count of the resource."""
    [per_node] = {shape.per_node for shape in groups.values()}
    needed = sum(shape.nodes for shape in groups.values())
    missing = needed - sum(count // per_node for count in machines)
    if missing > 0:
        sizes = ", ".join(f"{role} {shape.size}" for role, shape in groups.items())
        spread = " + ".join(str(count) for count in sorted(machines, reverse=True) if count) or "0"
        together = f", in sets of {per_node} that each fit on one machine" if per_node > 1 else ""
        raise InputError(
            f"The Ray cluster is too small: it lacks {missing * per_node} of the {needed * per_node} {resource}s that "
            f"the groups need ({sizes}){together}. Its machines have {spread}. Add to it, lower the num_*_nodes "
            "settings or num_gpus_per_node, or set placement to `colocated`."
        )


def lend_pod(settings: PpoSettings) -> None:
    """For torchrun's processes but the driver. The first in each other pod runs a Ray node, and the rest are idle."""
    if os.environ["LOCAL_RANK"] == "0" and not settings.ray_address:
        from kfp_rlhf.trainer.rl.on_ray.pods import serve

        serve(settings)
