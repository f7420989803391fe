"""Where the roles live: together in each process, or each on its own Ray workers. Nothing else differs."""

import contextlib
from collections.abc import Mapping

from kfp_rlhf.trainer.config import OnPolicySettings
from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.rl.roles import Roles, RoleSpec
from kfp_rlhf.trainer.runtime.job import Job


def place_roles(job: Job[OnPolicySettings], specs: Mapping[str, RoleSpec]) -> contextlib.AbstractContextManager[Roles]:
    """The roles, with their weights loaded."""
    if not job.settings.ray_groups():
        return contextlib.nullcontext(Roles.colocated(specs, job.settings, strategy_for(job.settings)))
    from kfp_rlhf.trainer.rl.on_ray.remote import on_ray_workers  # Ray is an extra.

    return on_ray_workers(job, specs)
