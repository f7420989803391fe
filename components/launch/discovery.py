"""Finds which kinds of job a cluster has. It asks the discovery endpoints, which need no rights, unlike the CRDs."""

import copy
from dataclasses import replace

from kfp_rlhf.components.launch.api import Api, ignoring
from kfp_rlhf.components.launch.kind import JobKind
from kfp_rlhf.components.launch.manifest import KINDS
from kfp_rlhf.components.launch.settings import AUTO, Request
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.errors import InputError


def with_launcher(api: Api, request: Request) -> Request:
    """The request with a launcher that the cluster has. `auto` takes the first of them."""
    launch = request.launch
    wanted = KINDS if launch.launcher == AUTO else {launch.launcher: KINDS[launch.launcher]}
    found = next((name for name, kind in wanted.items() if is_installed(api, kind)), None)
    if found is None:
        kinds, operators = zip(*((kind.name, kind.operator) for kind in wanted.values()), strict=True)
        other = "" if launch.launcher == AUTO else f", or set launcher to {AUTO}"
        raise InputError(f"The cluster has no {' or '.join(kinds)} CRD. Install {' or '.join(operators)}{other}.")
    # With `auto`, a patch may call the trainer's container by the name that it has in either kind.
    patch, names = copy.deepcopy(launch.pod_patch), [kind.container for kind in wanted.values()]
    match patch:
        case {"spec": {"containers": [*containers]}}:
            for container in containers:
                if isinstance(container, dict) and container.get("name") in names:
                    container["name"] = KINDS[found].container
    return replace(request, launch=launch.model_copy(update={"launcher": found, "pod_patch": patch}))


def is_installed(api: Api, kind: JobKind) -> bool:
    with ignoring(404):
        served = api.call("GET", f"/apis/{kind.resource.api_version}")["resources"]
        return any(resource["name"] == kind.resource.plural for resource in served)
    return False


def schema_of(api: Api, kind: JobKind) -> Object | None:
    if not kind.varies:
        return None
    schemas = api.call("GET", f"/openapi/v3/apis/{kind.resource.api_version}")["components"]["schemas"]
    return next((schema for name, schema in schemas.items() if name.endswith(f".{kind.name}")), None)
