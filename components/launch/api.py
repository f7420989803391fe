"""The Kubernetes API, as plain dictionaries. A call is retried through a short outage.

The `kubernetes` package is slow to load, so it is imported only once a cluster is used.
"""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from kfp_rlhf.components.launch.shapes import Object
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.log import log

OUTAGE_SECONDS = 600
FIRST_CONTACT_SECONDS = 15  # A server that has never answered is more likely the wrong one than down.
_WARM_UP_SECONDS = 10
_TIMEOUTS = (5, 30)  # To connect, and to read.
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Resource(NamedTuple):
    api_version: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


PODS = Resource("v1", "pods")
EVENTS = Resource("v1", "events")
POLICIES = Resource("networking.k8s.io/v1", "networkpolicies")
WORKFLOWS = Resource("argoproj.io/v1alpha1", "workflows")


class Refused(InputError):
    """The server understood a request, and said no."""

    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason
        # Webhooks, quotas and Pod Security answer 403 too.
        self.lacks_a_right = status == 403 and bool(re.search(r'User ".*" cannot \w+ resource', reason))
        remedy = " Apply images/manifests in the namespace." if self.lacks_a_right else ""
        remedy += " Log in to the cluster again." if status == 401 else ""
        super().__init__(f"Kubernetes refused: {reason.rstrip('.')}.{remedy}")


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress a refusal that has one of these statuses."""
    try:
        yield
    except Refused as error:
        if error.status not in statuses:
            raise


@contextlib.contextmanager
def if_permitted(otherwise: str = "") -> Iterator[None]:
    """Suppress a refusal for lack of a right, and log `otherwise` in its place."""
    try:
        yield
    except Refused as error:
        if not error.lacks_a_right:
            raise
        if otherwise:
            log.info(otherwise)


class Api:
    """Connects as the kubeconfig's user, or else as the pod's service account."""

    def __init__(self, namespace: str | None = None) -> None:
        self._client, self.home = _connect()
        self.namespace = namespace or self.home
        self.retries = True
        self._has_answered = False

    def get(self, resource: Resource, name: str, namespace: str | None = None) -> Object | None:
        with ignoring(404):
            return self.call("GET", f"{self._path(resource, namespace)}/{name}")
        return None

    def find(self, resource: Resource, **selectors: str) -> list[Object]:
        return list(self.call("GET", self._path(resource), None, **selectors)["items"])

    def create(self, resource: Resource, body: Object, **options: str) -> Object:
        # Without strict validation, the server drops a misspelt field in silence.
        return self.call("POST", self._path(resource), body, fieldValidation="Strict", **options)

    def patch(self, resource: Resource, name: str, changes: list[Object]) -> None:
        self.call("PATCH", f"{self._path(resource)}/{name}", changes)

    def delete(self, resource: Resource, name: str, uid: str | None = None) -> None:
        """With a `uid`, a later object of the same name is left alone."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid} if uid else {}}
        with ignoring(404, 409):
            self.call("DELETE", f"{self._path(resource)}/{name}", options)

    def log(self, pod: str, **options: str) -> str | None:
        """A pod's log, or None if it cannot be read. This is not retried, since the node may be gone."""
        try:
            return self._send("GET", f"{self._path(PODS)}/{pod}/log", None, options).decode(errors="replace")
        except (Refused, ConnectionError):
            return None

    def call(self, method: str, path: str, body: object = None, **query: str) -> Object:
        limit = 0 if not self.retries else OUTAGE_SECONDS if self._has_answered else FIRST_CONTACT_SECONDS
        down_at = -math.inf

        def is_transient(error: BaseException) -> bool:
            nonlocal down_at
            if isinstance(error, ConnectionError):
                if limit and down_at == -math.inf:
                    log.info(f"Kubernetes does not answer. Trying again for up to {limit} s.")
                down_at = time.monotonic()
                return True
            # A server that has just come back refuses for a moment, until it has read its roles and CRDs.
            warming_up = time.monotonic() - down_at < _WARM_UP_SECONDS
            return warming_up and isinstance(error, Refused) and error.status in (401, 403)

        retry, stop = retry_if_exception(is_transient), stop_after_delay(limit)
        retrying = Retrying(retry=retry, stop=stop, wait=wait_exponential(0.5, max=5), reraise=True)
        try:
            return dict(json.loads(retrying(self._send, method, path, body, query)))
        except ConnectionError as error:
            host = self._client.configuration.host
            raise RlhfError(f"Cannot reach Kubernetes at {host}: {error}. Check it and KUBECONFIG.") from None

    def _send(self, method: str, path: str, body: object, query: dict[str, str]) -> bytes:
        from kubernetes.client import ApiException  # type: ignore[import-untyped]
        from urllib3.exceptions import HTTPError

        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        try:
            content: bytes = self._client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=_TIMEOUTS,
            ).data
        except ApiException as error:
            if not 400 <= error.status < 500 or error.status in (408, 429):
                raise ConnectionError(_reason(error)) from None
            self._has_answered = True
            raise Refused(error.status, _reason(error)) from None
        except (HTTPError, OSError) as error:
            raise ConnectionError(first_line(error)) from None
        self._has_answered = True
        return content

    def _path(self, resource: Resource, namespace: str | None = None) -> str:
        scope = f"/namespaces/{namespace or self.namespace}" if resource.namespaced else ""
        return f"/{'apis' if resource.group else 'api'}/{resource.api_version}{scope}/{resource.plural}"


def _connect() -> tuple[Any, str]:
    """Returns a client, and the default namespace of its user."""
    from kubernetes import client, config  # type: ignore[import-untyped]

    configuration = client.Configuration()
    path = os.environ.get("KUBECONFIG")
    try:
        if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            namespace = _POD_NAMESPACE.read_text().strip()
        else:
            path = path or "~/.kube/config"
            config.load_kube_config(path, client_configuration=configuration)
            namespace = config.list_kube_config_contexts(path)[1]["context"].get("namespace", "default")
    except Exception as error:  # A malformed file raises whatever the loader trips over.
        raise InputError(
            f"Cannot use {path or 'the service account of this pod'} to reach a cluster: {first_line(error)}. "
            "Set KUBECONFIG to a kubeconfig file."
        ) from None
    configuration.retries = False
    return client.ApiClient(configuration), namespace


def _reason(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (ValueError, TypeError, KeyError):
        return str(error.reason)
