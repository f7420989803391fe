"""What a cluster has installed. It asks the discovery endpoints, which are open to all, as the CRDs are not."""

import copy
import json
from dataclasses import replace

from kfp_rlhf.components.launch.api import Api, Refused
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
    # Who leaves the kind open cannot know what it calls the trainer's container.
    patch = copy.deepcopy(launch.pod_patch)
    match patch:
        case {"spec": {"containers": [*containers]}}:
            for container in containers:
                if isinstance(container, dict) and container.get("name") in [
                    kind.container for kind in wanted.values()
                ]:
                    container["name"] = KINDS[found].container
    return replace(request, launch=launch.model_copy(update={"launcher": found, "pod_patch": patch}))


def is_installed(api: Api, kind: JobKind) -> bool:
    try:
        served = json.loads(api.call("GET", f"/apis/{kind.resource.api_version}"))["resources"]
    except Refused as error:
        if error.status != 404:
            raise
        return False
    return any(resource["name"] == kind.resource.plural for resource in served)


def schema_of(api: Api, kind: JobKind) -> Object | None:
    if not kind.varies:
        return None
    schemas = json.loads(api.call("GET", f"/openapi/v3/apis/{kind.resource.api_version}"))["components"]["schemas"]
    return next((schema for name, schema in schemas.items() if name.endswith(f".{kind.name}")), None)
