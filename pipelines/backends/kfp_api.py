"""A client for the REST API of Kubeflow Pipelines: credentials, requests, and a message for each failure.

It does not use `kfp.Client`, which prints, has no time limit, takes a login page for an empty answer, and sends the
credentials in ~/.config/kfp to any host.
"""

import json
import os
import ssl
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.log import log

_TIMEOUTS = (10, 30)  # Seconds to connect, and to read.
_PAGE_SIZE = 200  # The most that the server gives.
_SIGN_IN = "Give a current token (--token-file or RLHF_KFP_TOKEN) or cookies (--cookies-file or RLHF_KFP_COOKIES)."

KfpObject = dict[str, Any]  # A resource of the REST API. The server leaves out fields that are empty or false.


class UnavailableError(RlhfError):
    """The server did not answer, or failed."""


class NotFoundError(InputError):
    """The server has no such resource."""


class ConflictError(RlhfError):
    """The name is taken."""


class KfpServer:
    def __init__(
        self,
        host: str | None,
        namespace: str | None = None,
        token_file: Path | None = None,
        cookies_file: Path | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self.host = _checked_host(host)
        self._token_file, self._session = token_file, requests.Session()
        self._session.trust_env = False  # A password in ~/.netrc would replace the token.
        self._session.verify = _checked_authority(ca_file) if ca_file else True
        self._session.mount(self.host, requests.adapters.HTTPAdapter(max_retries=3))
        if cookies := _read_credential(cookies_file, "RLHF_KFP_COOKIES"):
            self._session.headers["Cookie"] = cookies
        self.namespace = self._checked_namespace(namespace)

    def link(self, page: str) -> str:
        return f"{os.environ.get('KF_PIPELINES_UI_ENDPOINT', '').rstrip('/') or self.host}/#/{page}"

    def call(self, method: str, path: str, **options: Any) -> KfpObject:
        """Make one request. The options are those of `requests`."""
        # The token is read each time: Kubernetes replaces a projected token within hours, and a wait can last days.
        token = _read_credential(self._token_file, "RLHF_KFP_TOKEN").removeprefix("Bearer ")
        url, headers = f"{self.host}/apis/v2beta1/{path}", {"Authorization": f"Bearer {token}"} if token else {}
        try:
            response = self._session.request(method, url, headers=headers, timeout=_TIMEOUTS, **options)
        except requests.TooManyRedirects:
            raise self._web_page() from None
        except requests.RequestException as error:
            raise self._no_answer(getattr(error.args[0], "reason", None) or error) from None
        answer = _json_object(response.content)
        if response.status_code >= HTTPStatus.MULTIPLE_CHOICES:
            raise self._refusal(response.status_code, answer or {})
        if answer is None:
            raise self._web_page()
        return answer

    def find(self, path: str, key: str, where: dict[str, str], **query: Any) -> Iterator[KfpObject]:
        """Yield each item whose fields equal those of `where`, page after page. A page has its items under `key`."""
        predicates = [{"key": name, "operation": "EQUALS", "string_value": value} for name, value in where.items()]
        query |= {"filter": json.dumps({"predicates": predicates})} if predicates else {}
        while True:
            page = self.call("GET", path, params=query | {"page_size": _PAGE_SIZE})
            yield from page.get(key, [])
            if not page.get("next_page_token"):
                return
            query["page_token"] = page["next_page_token"]

    def _checked_namespace(self, namespace: str | None) -> str | None:
        try:
            multi_user = self.call("GET", "healthz").get("multi_user")
        except NotFoundError:
            raise InputError(
                f"There is no Kubeflow Pipelines 2 API at {self.host}. Check --host: in a full Kubeflow, it ends with "
                "/pipeline."
            ) from None
        if multi_user and not namespace:
            raise InputError(f"{self.host} is in multi-user mode. Name your profile's namespace with --namespace.")
        if namespace and not multi_user:
            log.info(
                f"{self.host} is in single-user mode, so it runs everything in its own namespace, whatever --namespace."
            )
        return namespace if multi_user else None

    def _refusal(self, status: int, answer: KfpObject) -> RlhfError:
        # The upload endpoints word their errors differently from the rest.
        words = answer.get("message") or answer.get("error_message")
        said = f"HTTP {status}: {' '.join(str(words).split()).rstrip('.')}" if words else f"HTTP {status}"
        if status == HTTPStatus.UNAUTHORIZED:
            return InputError(f"{self.host} does not know who you are (HTTP {status}). {_SIGN_IN}")
        if status == HTTPStatus.FORBIDDEN:
            return InputError(
                f"{self.host} denies access ({said}). Check --namespace, and your rights there. {_SIGN_IN}"
            )
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            return UnavailableError(f"{self.host} failed ({said}).")
        kinds: dict[int, type[RlhfError]] = {HTTPStatus.NOT_FOUND: NotFoundError, HTTPStatus.CONFLICT: ConflictError}
        return kinds.get(status, InputError)(f"{self.host} refused the request ({said}).")

    def _no_answer(self, cause: Exception) -> RlhfError:
        if cause.args and isinstance(cause.args[0], ssl.SSLCertVerificationError):
            reason = cause.args[0].verify_message.rstrip(".")
            return InputError(
                f"The certificate of {self.host} is not trusted: {reason}. Give its authority in --ca-file."
            )
        return UnavailableError(f"Cannot reach {self.host}: {first_line(cause.__cause__ or cause)}.")

    def _web_page(self) -> InputError:
        return InputError(f"{self.host} answers with a web page, probably for logging in. Check --host. {_SIGN_IN}")


def _read_credential(file: Path | None, variable: str) -> str:
    try:
        value = (file.read_text("latin-1") if file else os.environ.get(variable, "")).strip()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    # The HTTP library's own error would quote the value.
    if (file and not value) or not (value.isascii() and value.isprintable()):
        raise InputError(f"{file or variable} must hold the credential alone, as one line of ASCII.")
    return value


def _checked_host(host: str | None) -> str:
    if not host:
        raise InputError("Name the Kubeflow Pipelines server with --host URL, or in KF_PIPELINES_ENDPOINT.")
    if any(mark in host for mark in "@?#"):
        raise InputError("--host holds credentials, a query or a page of the UI. Give the server's address alone.")
    try:
        parts = urlsplit(host)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise InputError(f"--host '{host}' is not an address such as http://localhost:8080 or https://HOST/pipeline.")


def _checked_authority(path: Path) -> str:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise InputError(f"--ca-file {path} is not a readable file of PEM certificates: {error.strerror}.") from None
    return str(path)


def _json_object(body: bytes) -> KfpObject | None:
    try:
        answer = json.loads(body)
    except ValueError:
        return None
    return answer if isinstance(answer, dict) else None
