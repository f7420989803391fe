"""Finds what would stop a job, before one is created. It skips what the caller has no right to read."""

from collections.abc import Iterator, Sequence

from kfp_rlhf.components.launch import discovery, manifest
from kfp_rlhf.components.launch.api import EVENTS, PODS, POLICIES, WORKFLOWS, Api, Refused, Resource, if_permitted
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.manifest import JobObjects
from kfp_rlhf.components.launch.network_policy import policy_for
from kfp_rlhf.components.launch.settings import OPTIONAL_KEYS, STEP_ACCOUNT, STEP_ACCOUNTS, LaunchSettings, Request
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.components.launch.trainjob import RUNTIMES, named_runtimes
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.log import log

_SECRETS = Resource("v1", "secrets")
_ACCOUNTS = Resource("v1", "serviceaccounts")
_CLAIMS = Resource("v1", "persistentvolumeclaims")
_LOGS = Resource("v1", "pods/log")
_REVIEW = Resource("authorization.k8s.io/v1", "localsubjectaccessreviews")


def check_cluster(request: Request, step_volumes: Sequence[Object] = ()) -> list[str]:
    """Returns a sentence for each problem. `step_volumes` are the job's volumes that a pipeline's steps mount too."""
    if request.launch.launcher == "local":
        return []
    try:
        api = Api(request.launch.namespace)
        api.retries = False
        request = discovery.with_launcher(api, request)
        kind = manifest.KINDS[request.launch.launcher]
        built = manifest.build(request, schema=discovery.schema_of(api, kind))
        policy = policy_for(request, built)
        problems = [*_permissions(api, kind, built, policy), *_objects(api, request.launch, built, step_volumes)]
        return problems or list(_dry_runs(api, kind, built, policy))
    except RlhfError as error:
        return [str(error)]


def _dry_runs(api: Api, kind: JobKind, built: JobObjects, policy: Object | None) -> Iterator[str]:
    """Dry-run the job against its schema and its operator's webhook, and one of its pods against admission control."""
    # The job gets another name, so that one that is running is not in the way.
    fresh = {"metadata": built.job["metadata"] | {"name": f"{built.job['metadata']['name']}-check"}}
    pod = built.template | {"metadata": built.template.get("metadata", {}) | {"name": fresh["metadata"]["name"]}}
    own = [(RUNTIMES, built.runtime, "the job's runtime")] if built.runtime else []
    own += [(POLICIES, policy, "the job's NetworkPolicy")] if policy else []
    for resource, body, title in [*own, (kind.resource, built.job | fresh, "the job"), (PODS, pod, "the job's pod")]:
        try:
            api.create(resource, body, dryRun="All")
        except Refused as error:
            if error.lacks_a_right:
                log.info(f"Not checked, for lack of the right to create it: {title}.")
            elif built.lacks_runtime(error.reason):
                log.info("Not checked by Trainer's webhook: the job, since its runtime is not there yet.")
            elif error.status != 409:  # The runtime may be there from an earlier job.
                yield f"Kubernetes would refuse {title}: {error.reason.rstrip('.')}."
                return


def _permissions(api: Api, kind: JobKind, built: JobObjects, policy: Object | None) -> Iterator[str]:
    """Check the rights of each account in the namespace that a pipeline's steps may run as."""
    needed = {kind.resource: ["create", "list", "delete"], PODS: ["get", "list"], _LOGS: ["get"], EVENTS: ["list"]}
    needed |= {WORKFLOWS: ["get"]} | ({RUNTIMES: ["create"]} if built.runtime else {})
    needed |= {POLICIES: ["create", "list", "patch", "delete"]} if policy else {}
    with if_permitted("Not checked, for lack of the right to ask: the permissions of the steps' service account."):
        for account in [name for name in STEP_ACCOUNTS if api.get(_ACCOUNTS, name)] or [STEP_ACCOUNT]:
            denied = [
                f"{verb} {resource.plural}"
                for resource, verbs in needed.items()
                for verb in verbs
                if not _is_allowed(api, verb, resource, account)
            ]
            if denied:
                yield (
                    f"The service account {account} may not {', '.join(denied)} in the namespace {api.namespace}. "
                    "Apply images/manifests there."
                )


def _is_allowed(api: Api, verb: str, resource: Resource, account: str) -> bool:
    plural, _, part = resource.plural.partition("/")
    action = {"verb": verb, "group": resource.group, "resource": plural, "subresource": part}
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{api.namespace}"]
    subject = {"user": f"system:serviceaccount:{api.namespace}:{account}", "groups": groups}
    review = {"spec": {"resourceAttributes": action | {"namespace": api.namespace}, **subject}}
    return bool(api.create(_REVIEW, review)["status"]["allowed"])


def _objects(api: Api, launch: LaunchSettings, built: JobObjects, step_volumes: Sequence[Object]) -> Iterator[str]:
    keys: dict[str, dict[str, str]] = {name: {} for name in launch.image_pull_secrets}
    keys |= launch.secrets()
    accounts = [(_ACCOUNTS, launch.service_account)] if launch.service_account else []
    claims = [(_CLAIMS, name) for name in _claims(launch.volumes)]
    runtimes = [] if built.runtime else named_runtimes(built.job)
    for resource, name in [*runtimes, *accounts, *claims, *((_SECRETS, name) for name in keys)]:
        title = f"{resource.plural.removesuffix('s')} {name}"
        with if_permitted(f"Not checked, for lack of the right to read it: the {title}."):
            if (found := api.get(resource, name)) is None:
                where = f"the namespace {api.namespace}" if resource.namespaced else "the cluster"
                yield f"There is no {title} in {where}. Create it, or name another."
            elif resource == _SECRETS:
                absent = set(keys[name].values()) - OPTIONAL_KEYS - found.get("data", {}).keys()
                yield from (f"The {title} has no key {key}. Add it." for key in sorted(absent))
            elif resource == _CLAIMS and (launch.nodes > 1 or name in _claims(step_volumes)):
                users = "the job's pods" if launch.nodes > 1 else "a step and its job"
                # This only warns, since a selector or the volume itself may keep them all on one node.
                if not any(mode.endswith("Many") for mode in found["spec"]["accessModes"]):
                    problem = f"the {title} serves one node at a time, and {users} mount it"
                    log.info(f"Warning: {problem}. Make it ReadWriteMany.")


def _claims(volumes: Sequence[Object]) -> list[str]:
    return [each["persistentVolumeClaim"].get("claimName") for each in volumes if "persistentVolumeClaim" in each]
