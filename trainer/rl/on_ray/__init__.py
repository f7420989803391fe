"""Each role in its own group of Ray workers. The process that runs the stage drives them, and holds no model.

This module imports neither Ray nor torch.
"""

import os

from kfp_rlhf.trainer.config import StageSettings


def join_ray_cluster(settings: StageSettings) -> None:
    """For torchrun's processes but the driver. The first in each other pod runs a Ray node, and the rest are idle."""
    if os.environ["LOCAL_RANK"] == "0" and not settings.uses_outside_ray_cluster():
        from kfp_rlhf.trainer.rl.on_ray.pods import serve

        serve(settings)
