"""Finds what would stop a job, before one is created. What the caller may not look at is not held against it."""

import json
from collections.abc import Iterator

from kfp_rlhf.components.launch.api import EVENTS, PODS, WORKFLOWS, Api, Refused, Resource
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.manifest import KINDS
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.errors import RlhfError

_SECRETS = Resource("v1", "secrets")
_ACCOUNTS = Resource("v1", "serviceaccounts")
_LOGS = Resource("v1", "pods/log")
_OWN_REVIEW = Resource("authorization.k8s.io/v1", "selfsubjectaccessreviews", namespaced=False)
_REVIEW = Resource("authorization.k8s.io/v1", "localsubjectaccessreviews")


def check_cluster(launch: LaunchSettings, account: str | None = None) -> list[str]:
    """A sentence for each problem. The permissions are the caller's, or those of the steps' service `account`."""
    if launch.launcher == "local":
        return []
    kind = KINDS[launch.launcher]
    try:
        api = Api(launch.namespace)
        api.patient = False
        if not _is_installed(api, kind):
            return [not_installed(kind), *_objects(api, launch, [])]
        return [*_permissions(api, kind, account), *_objects(api, launch, kind.needs(launch))]
    except RlhfError as error:
        return [str(error)]


def not_installed(kind: JobKind) -> str:
    return f"The cluster has no {kind.name} CRD. Install {kind.operator}, or choose another launcher."


def _is_installed(api: Api, kind: JobKind) -> bool:
    """By discovery, which is open to all, as the CRDs themselves are not."""
    try:
        served = json.loads(api.call("GET", f"/apis/{kind.resource.api_version}"))["resources"]
    except Refused as error:
        if error.status != 404:
            raise
        return False
    return any(resource["name"] == kind.resource.plural for resource in served)


def _permissions(api: Api, kind: JobKind, account: str | None) -> Iterator[str]:
    needed = {kind.resource: ["create", "list", "delete"], PODS: ["list"], _LOGS: ["get"], EVENTS: ["list"]}
    if account:
        needed |= {PODS: ["get", "list"], WORKFLOWS: ["get"]}
    who = f"The service account {account}" if account else "You"
    try:
        for resource, verbs in needed.items():
            if denied := [verb for verb in verbs if not _is_allowed(api, verb, resource, account)]:
                yield (
                    f"{who} may not {', '.join(denied)} {resource.plural} in the namespace {api.namespace}. "
                    "The Role in images/manifests allows it."
                )
    except Refused as error:
        if error.status != 403:
            raise
        say(f"Not checked, for lack of the right to ask: the permissions of {account or 'this user'}.")


def _is_allowed(api: Api, verb: str, resource: Resource, account: str | None) -> bool:
    plural, _, part = resource.plural.partition("/")
    action = {
        "namespace": api.namespace,
        "verb": verb,
        "group": resource.group,
        "resource": plural,
        "subresource": part,
    }
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{api.namespace}"]
    subject = {"user": f"system:serviceaccount:{api.namespace}:{account}", "groups": groups} if account else {}
    review = api.create(_REVIEW if account else _OWN_REVIEW, {"spec": {"resourceAttributes": action, **subject}})
    return bool(review["status"]["allowed"])


def _objects(api: Api, launch: LaunchSettings, others: list[tuple[Resource, str]]) -> Iterator[str]:
    keys: dict[str, dict[str, str]] = {name: {} for name in launch.image_pull_secrets}
    keys |= launch.secrets()
    accounts = [(_ACCOUNTS, launch.service_account)] if launch.service_account else []
    for resource, name in [*others, *accounts, *((_SECRETS, name) for name in keys)]:
        title = f"{resource.plural.removesuffix('s')} {name}"
        try:
            found = api.get(resource, name)
        except Refused as error:
            if error.status != 403:
                raise
            say(f"Not checked, for lack of the right to read it: the {title}.")
            continue
        if found is None:
            where = f"the namespace {api.namespace}" if resource.namespaced else "the cluster"
            yield f"There is no {title} in {where}. Create it, or name another."
        elif resource == _SECRETS:
            yield from (
                f"The {title} has no key {key}. Add it." for key in keys[name] if key not in found.get("data", {})
            )
