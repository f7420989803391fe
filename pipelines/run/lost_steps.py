"""Has Argo retry a step whose pod Kubernetes took away, and deletes the jobs of steps that did not come back."""

import os
from collections.abc import Sequence

from kfp_rlhf.components.launch.api import WORKFLOWS, Api
from kfp_rlhf.components.launch.jobs import delete_all
from kfp_rlhf.components.launch.owner import Owner
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.log import log

# Retry unless the step chose its exit code. To Argo a pod that is gone is an error, but an evicted one is a failure.
_OWN_EXIT_CODES = f'["{RlhfError.exit_code}", "{InputError.exit_code}"]'
RETRY_STRATEGY = {
    "limit": 2,
    "retryPolicy": "Always",
    "expression": f'lastRetry.status == "Error" || lastRetry.exitCode not in {_OWN_EXIT_CODES}',
}


def is_under_kfp() -> bool:
    return "KFP_POD_UID" in os.environ


def have_kfp_retry() -> None:
    """Patch our retry strategy into this run's Workflow. KFP 2.17 retries only errors, whatever a pipeline says."""
    try:
        api = Api()
        reference = Owner.find(api).workflow
        workflow = reference and api.get(WORKFLOWS, reference["name"])
        # Argo would start a second pod beside this one, if this one had begun with no strategy at all.
        if not workflow or "retryStrategy" not in workflow["spec"].get("templateDefaults", {}):
            log.info("A lost step will fail this run, since Argo's workflowDefaults have no retryStrategy.")
            return
        changes = [
            {"op": "add", "path": f"/spec/templates/{index}/retryStrategy", "value": RETRY_STRATEGY}
            for index, template in enumerate(workflow["spec"]["templates"])
            if "container" in template
        ]
        api.patch(WORKFLOWS, workflow["metadata"]["name"], changes)
    except RlhfError as error:
        reason = getattr(error, "reason", error)
        log.info(f"An evicted step will fail this run, which cannot patch its Workflow: {reason}")


def delete_jobs(namespaces: Sequence[str]) -> None:
    """Delete this run's jobs, in the step's namespace and in those given."""
    for namespace in (None, *namespaces):
        try:
            api = Api(namespace)
            if (owner := Owner.find(api)).workflow:
                delete_all(api, owner)
        except RlhfError as error:
            log.info(f"A job of this run may be left. {error}")
