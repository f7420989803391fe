"""A job's owner: the Argo Workflow that this step belongs to, under KFP or not, or else a person's command.

Cancelling a run and losing the step's pod both arrive as SIGTERM. Only the Workflow can tell them apart.
"""

import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from kfp_rlhf.components.launch.api import PODS, WORKFLOWS, Api
from kfp_rlhf.components.launch.merge import merged
from kfp_rlhf.components.launch.settings import POD_NAME_VARIABLE
from kfp_rlhf.components.launch.shapes import Object

OWNER_ANNOTATION = "kfp-rlhf/owner"


@dataclass(frozen=True)
class Owner:
    api: Api
    workflow: Object | None  # An owner reference to it.

    @classmethod
    def find(cls, api: Api) -> Self:
        name = os.environ.get(POD_NAME_VARIABLE)
        pod = api.get(PODS, name, api.home) if name else None
        for reference in pod["metadata"].get("ownerReferences", []) if pod else []:
            if reference["kind"] == "Workflow":
                # Without blockOwnerDeletion, which would take rights on the Workflow's finalizers.
                return cls(api, {key: reference[key] for key in ("apiVersion", "kind", "name", "uid")})
        return cls(api, None)

    def claim(self, job: Object) -> Object:
        # The garbage collector deletes at once a job whose owner is in another namespace.
        references = [self.workflow] if self.workflow and self.api.namespace == self.api.home else None
        metadata = {"annotations": {OWNER_ANNOTATION: self._id}, "ownerReferences": references}
        return dict(merged(job, {"metadata": metadata}))

    def owns(self, job: Object) -> bool:
        return bool(job["metadata"].get("annotations", {}).get(OWNER_ANNOTATION) == self._id)

    def is_terminating(self) -> bool:
        if self.workflow is None:
            return False
        workflow = self.api.get(WORKFLOWS, self.workflow["name"], self.api.home)
        if workflow is None or workflow["metadata"]["uid"] != self._id or "deletionTimestamp" in workflow["metadata"]:
            return True
        # Argo terminates a run by `shutdown`, and KFP by a deadline of zero.
        deadline, started = workflow["spec"].get("activeDeadlineSeconds"), workflow.get("status", {}).get("startedAt")
        ends = datetime.fromisoformat(started) + timedelta(seconds=deadline) if deadline and started else None
        return bool(workflow["spec"].get("shutdown") or deadline == 0 or (ends and datetime.now(UTC) >= ends))

    @property
    def _id(self) -> str:
        return str(self.workflow["uid"]) if self.workflow else "command"
