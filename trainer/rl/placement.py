"""Where PPO's roles live. Nothing else differs between the placements."""

import contextlib

from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.rl.roles import Cast, Roles


def placed(job: Job[PpoSettings], cast: Cast) -> contextlib.AbstractContextManager[Roles]:
    """The roles, with their weights loaded."""
    if job.settings.placement == "colocated":
        return contextlib.nullcontext(Roles.together(cast, job.settings, strategy_for(job.settings)))
    from kfp_rlhf.trainer.rl.on_ray.remote import apart  # Ray is an extra.

    return apart(job, cast)
