"""Whether a job's pods can be told where its inputs and its output are."""

import os
import re
from pathlib import Path
from typing import Any

from kfp_rlhf.components.launch.settings import Request
from kfp_rlhf.trainer.config import Use
from kfp_rlhf.trainer.data import templates
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.location import local_path, scheme

_CREDENTIAL = re.compile(r"^[^/]*//[^/?#]*@|[?&][^=&]*(sig|token|key|secret|password|credential|auth)[^=&]*=", re.I)


def for_pods(request: Request) -> Request:
    """The request with its paths made absolute, since the pods start in another folder."""
    values: dict[str, Any] = {}
    for name, uris in _uris(request).items():
        for uri in uris:
            if scheme(uri) and _CREDENTIAL.search(uri):
                raise InputError(
                    f"{name} is {public(uri)}, whose credentials the job would show to all who can read it. "
                    "Copy the file to S3, and give that address."
                )
        uris = [str(_path(uri)) if _is_path(request, name, uri) else uri for uri in uris]
        values[name] = uris if name in request.settings.marked(Use.SOURCES) else uris[0]
    return Request(request.settings.model_copy(update=values), request.launch)


def require_reachable(request: Request) -> None:
    """A path must be on a volume that the pods share with the launcher."""
    mounts = [volume["mountPath"] for volume in request.launch.volumes if not {"emptyDir", "ephemeral"} & set(volume)]
    for name, uris in _uris(request).items():
        for path in (_path(uri) for uri in uris if _is_path(request, name, uri)):
            if not any(map(path.is_relative_to, mounts)):
                raise InputError(
                    f"{request.settings.stage}: {name} is the local path {path}, which a job's pods cannot see. "
                    "Give an s3:// URI, or name in `volumes` a volume that is mounted at the same path here and there."
                )


def local_paths(request: Request) -> list[Path]:
    return [_path(uri) for name, uris in _uris(request).items() for uri in uris if _is_path(request, name, uri)]


def _uris(request: Request) -> dict[str, list[str]]:
    names = ["output", *request.settings.marked(Use.MODEL, Use.DATA, Use.SOURCES, Use.TEMPLATE)]
    given = request.settings.model_dump(include=set(names), exclude_unset=True)
    return {name: value if isinstance(value, list) else [value] for name, value in given.items() if value}


def _is_path(request: Request, name: str, uri: str) -> bool:
    if scheme(uri):
        return scheme(uri) == "file"
    if name in request.settings.marked(Use.MODEL):
        # Otherwise it is a name on the hub. A judge may be FILE.py:NAME.
        return uri.startswith((".", "/", "~")) or uri.count("/") > 1 or ".py:" in uri or local_path(uri).exists()
    return name not in request.settings.marked(Use.TEMPLATE) or uri not in templates.NAMED


def _path(uri: str) -> Path:
    return Path(os.path.normpath(local_path(uri)))
