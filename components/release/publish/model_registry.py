"""Publishes to Kubeflow's Model Registry. It has no aliases, so a property of the model names the version to serve.

This uses the REST interface, because each release of the Python client speaks only one version of it.
"""

import os
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from kfp_rlhf.components.bearer import as_token
from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.components.release.publish.line import ROOT, STATUS, VERSION, Line, Version
from kfp_rlhf.components.release.publish.settings import ModelRegistrySettings
from kfp_rlhf.trainer.errors import RlhfError

TOKEN_VARIABLE, TOKEN_FILE_VARIABLE = "RLHF_MODEL_REGISTRY_TOKEN", "RLHF_MODEL_REGISTRY_TOKEN_FILE"
_SECONDS_A_TRY = 20
_LONGEST_CARD = 60_000


def publish(settings: ModelRegistrySettings, line: Line) -> str:
    with requests.Session() as session:
        server = _Server(session, settings.url)
        model = next((each for each in server.items("registered_models") if each["name"] == settings.name), None)
        new = {"name": settings.name, "customProperties": _properties({ROOT: line.root.uri})}
        model = model or server.call("POST", "registered_models", new)
        line.require_own(f"The model {settings.name}", _property(model, ROOT))

        found = {each["name"]: each for each in server.items(f"registered_models/{model['id']}/versions")}
        for version in line.versions:
            # A version and its artifact are written apart. It gets a status only once it has both.
            if version.status != "freed" and not _property(found.get(version.name, {}), STATUS):
                found[version.name] = _register(server, model, version, found.get(version.name))
        for name, status in line.statuses(
            {name: _property(each, STATUS) or "" for name, each in found.items()}
        ).items():
            state = "LIVE" if status in ("production", "earlier") else "ARCHIVED"
            server.update("model_versions", found[name], {STATUS: status}, state=state)
        server.update("registered_models", model, {ROOT: line.root.uri, VERSION: line.production.name})
    return f"model-registry://{settings.name}/{line.production.name}"


def _register(server: "_Server", model: Object, version: Version, begun: Object | None) -> Object:
    new = {
        "name": version.name,
        "registeredModelId": model["id"],
        "author": "kfp-rlhf",
        "description": version.card(_LONGEST_CARD),
        "customProperties": _properties(version.metadata()),
    }
    registered = begun or server.call("POST", "model_versions", new)
    artifacts = f"model_versions/{registered['id']}/artifacts"
    if not any(each["artifactType"] == "model-artifact" for each in server.items(artifacts)):
        artifact = {"name": model["name"], "uri": version.uri, "modelFormatName": "huggingface"}
        server.call("POST", artifacts, artifact | {"artifactType": "model-artifact"})
    return registered


def _properties(values: Mapping[str, str | float]) -> Object:
    return {
        name: {"metadataType": "MetadataStringValue", "string_value": value}
        if isinstance(value, str)
        else {"metadataType": "MetadataDoubleValue", "double_value": value}
        for name, value in values.items()
    }


def _property(resource: Object, name: str) -> str | None:
    value: str | None = resource.get("customProperties", {}).get(name, {}).get("string_value")
    return value


class _Server:
    def __init__(self, session: requests.Session, url: str) -> None:
        self._session, self._url = session, url.rstrip("/")
        retry = Retry(2, backoff_factor=1, status_forcelist=(429, 502, 503, 504), raise_on_status=False)
        session.mount("http", HTTPAdapter(max_retries=retry))
        session.auth = _with_token  # With none, requests would send a password from ~/.netrc.
        self._version = "v1"
        if self._send("GET", "registered_models", pageSize="1").status_code == HTTPStatus.NOT_FOUND:
            self._version = "v1alpha3"

    def items(self, path: str) -> Iterator[Object]:
        page = self.call("GET", path, pageSize="100", orderBy="ID")
        while page["items"]:
            yield from page["items"]
            if not page["nextPageToken"]:
                return
            page = self.call("GET", path, pageSize="100", orderBy="ID", nextPageToken=page["nextPageToken"])

    def update(self, kind: str, resource: Object, properties: Mapping[str, str], **fields: str) -> None:
        """A request replaces all properties, so it repeats the others."""
        if any(_property(resource, name) != value for name, value in properties.items()):
            merged = resource.get("customProperties", {}) | _properties(properties)
            self.call("PATCH", f"{kind}/{resource['id']}", {"customProperties": merged, **fields})

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        answer = self._send(method, path, body, **query)
        if answer.status_code >= HTTPStatus.MULTIPLE_CHOICES:
            wants_a_login = answer.is_redirect or answer.status_code in (401, 403)
            remedy = f" Set {TOKEN_VARIABLE} or {TOKEN_FILE_VARIABLE}." * wants_a_login
            said = " ".join(answer.text.split())[:200]
            raise RlhfError(f"{self._url} answered HTTP {answer.status_code} to {method} {path}: {said}.{remedy}")
        return dict(answer.json())

    def _send(self, method: str, path: str, body: Object | None = None, **query: str) -> requests.Response:
        url = f"{self._url}/api/model_registry/{self._version}/{path}"
        try:
            return self._session.request(method, url, query, json=body, timeout=_SECONDS_A_TRY, allow_redirects=False)
        except requests.RequestException as error:
            raise RlhfError(f"Cannot reach {self._url}: {type(error).__name__}.") from None


def _with_token(request: requests.PreparedRequest) -> requests.PreparedRequest:
    file = os.environ.get(TOKEN_FILE_VARIABLE)
    if token := as_token(
        Path(file).read_text() if file else os.environ.get(TOKEN_VARIABLE, ""), file or TOKEN_VARIABLE
    ):
        request.headers["Authorization"] = f"Bearer {token}"
    return request
