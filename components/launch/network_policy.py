"""A job's NetworkPolicy. Its pods' rendezvous has no authentication, so only they may connect to each other.

A policy is created before its job, so that no pod starts without one. The job then becomes its owner, and Kubernetes
deletes the two together. A launcher that dies in between leaves a policy that is unbound, for the next one to clear.
"""

import secrets
from datetime import UTC, datetime, timedelta

from kfp_rlhf.components.launch.api import PODS, POLICIES, Api, ignoring
from kfp_rlhf.components.launch.manifest import APP_LABEL, KINDS, OUTPUT_LABEL, JobObjects
from kfp_rlhf.components.launch.merge import merged
from kfp_rlhf.components.launch.owner import OWNER_ANNOTATION, Owner
from kfp_rlhf.components.launch.settings import Request
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.log import log

ABANDONED_AFTER = timedelta(hours=1)  # Longer than a living launcher takes to create its job, outages included.


def policy_for(request: Request, built: JobObjects) -> Object | None:
    """The policy to create before a job. Logs a note if the pods will stay open to others."""
    if request.settings.uses_outside_ray_cluster():
        log.info(
            "The job gets no NetworkPolicy, since the workers at ray_address must reach its pod. Only Ray listens "
            "there, guarded by your Ray cluster's token if it has one."
        )
        return None
    if request.launch.nodes > 1 and _sets_host_network([built.job, built.runtime]):
        log.info("Warning: no NetworkPolicy applies with hostNetwork. Whoever reaches a node can reach the rendezvous.")
    return _policy(built.job)


class Policies:
    def __init__(self, api: Api, owner: Owner) -> None:
        self.api, self.owner = api, owner
        self._unbound: list[str] = []  # The names of those that this launcher has created.

    def create(self, policy: Object) -> None:
        """Create it under a new name, since an earlier job's policy of the same name may be about to be collected."""
        name = f"{policy['metadata']['name']}-{secrets.token_hex(3)}"
        self._unbound.append(name)
        with ignoring(409):  # The answer to our own request was lost.
            self.api.create(POLICIES, self.owner.claim(merged(policy, {"metadata": {"name": name}})))

    def bind(self, job: Object) -> None:
        """Give a job the unbound policies of its output, and a new one if none selects its pods."""
        policy, output = _policy(job), job["metadata"]["labels"][OUTPUT_LABEL]
        owners = [{key: (job | job["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}]

        def will_last(found: Object) -> bool:
            return not _is_bound(found) or found["metadata"]["ownerReferences"] == owners

        if not any(each["spec"] == policy["spec"] and will_last(each) for each in _ours(self.api)):
            self.create(policy)
        for each in (each["metadata"] for each in _ours(self.api) if not _is_bound(each)):
            if each["labels"][OUTPUT_LABEL] == output:
                with ignoring(404):
                    change = {"op": "add", "path": "/metadata/ownerReferences", "value": owners}
                    self.api.patch(POLICIES, each["name"], [change])
            elif self._is_abandoned(each):
                self.api.delete(POLICIES, each["name"])
        self._unbound.clear()

    def withdraw(self) -> None:
        """Delete the policies that this launcher created and has not bound to a job."""
        while self._unbound:
            with ignoring(403):  # Then it could not create one either.
                self.api.delete(POLICIES, self._unbound.pop())

    def _is_abandoned(self, metadata: Object) -> bool:
        age = datetime.now(UTC) - datetime.fromisoformat(metadata["creationTimestamp"])
        selector = f"{OUTPUT_LABEL}={metadata['labels'][OUTPUT_LABEL]}"
        return age > ABANDONED_AFTER and not self.api.find(PODS, labelSelector=selector)


def delete_unbound(api: Api, owner: Owner) -> None:
    """Delete a Workflow's policies that no job owns."""
    with ignoring(403):
        for policy in _ours(api):
            if owner.owns(policy) and not _is_bound(policy):
                api.delete(POLICIES, policy["metadata"]["name"])


def _policy(job: Object) -> Object:
    """The policy selects pods by the label that the operator gives them, which a patch cannot remove."""
    [label] = [kind.job_label for kind in KINDS.values() if kind.name == job["kind"]]
    metadata = {key: job["metadata"][key] for key in ("name", "namespace") if key in job["metadata"]}
    labels = dict([APP_LABEL]) | {OUTPUT_LABEL: job["metadata"]["labels"][OUTPUT_LABEL]}
    pods = {"podSelector": {"matchLabels": {label: metadata["name"]}}}
    return {
        "apiVersion": POLICIES.api_version,
        "kind": "NetworkPolicy",
        "metadata": metadata | {"labels": labels},
        "spec": pods | {"policyTypes": ["Ingress"], "ingress": [{"from": [pods]}]},
    }


def _sets_host_network(part: object) -> bool:
    if isinstance(part, dict):
        return bool(part.get("hostNetwork")) or _sets_host_network(list(part.values()))
    return isinstance(part, list) and any(map(_sets_host_network, part))


def _ours(api: Api) -> list[Object]:
    """The policies that launchers made. One that a user copied from --dry-run has the labels but no annotation."""
    found = api.find(POLICIES, labelSelector=f"{'='.join(APP_LABEL)},{OUTPUT_LABEL}")
    return [policy for policy in found if OWNER_ANNOTATION in policy["metadata"].get("annotations", {})]


def _is_bound(policy: Object) -> bool:
    kinds = {kind.name for kind in KINDS.values()}
    return any(owner["kind"] in kinds for owner in policy["metadata"].get("ownerReferences", []))
