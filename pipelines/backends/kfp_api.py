"""The connection to a Kubeflow Pipelines server: credentials, requests, and failures in words.

Requests go through the services that `kfp.Client` exposes. Its shortcuts print, have no time limit, and take a login
page for an empty answer.
"""

import json
import os
import ssl
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import kfp
import urllib3
from kfp.client import TokenCredentialsBase
from kfp_server_api import ApiException

from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.log import log

_SECONDS_TO_CONNECT_AND_READ = (10, 30)
_PAGE_SIZE = 200  # The most that the server gives.
_SIGN_IN = "Give a current token (--token-file or RLHF_KFP_TOKEN) or cookies (--cookies-file or RLHF_KFP_COOKIES)."

KfpObject = dict[str, Any]  # A resource of the REST API. The server leaves out fields that are empty or false.


class UnavailableError(RlhfError):
    """The server did not answer, or failed."""


class NotFoundError(InputError):
    pass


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
        token = _Credential(token_file, "RLHF_KFP_TOKEN")
        with warnings.catch_warnings(action="ignore"):
            self.client = _Client(
                host=self.host,
                credentials=_Token(token) if token.read() else None,
                cookies=_Credential(cookies_file, "RLHF_KFP_COOKIES").read(),
                ssl_ca_cert=ca_file and _checked_authority(ca_file),
            )
        self.namespace = self._usable(namespace)

    def link(self, page: str) -> str:
        return f"{os.environ.get('KF_PIPELINES_UI_ENDPOINT', '').rstrip('/') or self.host}/#/{page}"

    def call(self, method: Callable[..., Any], *arguments: Any, **query: Any) -> KfpObject:
        """Make one request with a method of one of the client's services."""
        try:
            body = method(
                *arguments, **query, _preload_content=False, _request_timeout=_SECONDS_TO_CONNECT_AND_READ
            ).data
        except ApiException as error:
            raise self._refusal(error.status, error.body) from None
        except urllib3.exceptions.HTTPError as error:
            raise self._no_answer(getattr(error, "reason", None) or error) from None
        if (answer := _record(body)) is None:
            raise self._web_page()
        return answer

    def find(self, method: Callable[..., Any], key: str, where: dict[str, str], **query: Any) -> Iterator[KfpObject]:
        """Everything that a list method gives under `key`, page after page, whose fields equal those of `where`."""
        predicates = [{"key": name, "operation": "EQUALS", "string_value": value} for name, value in where.items()]
        query |= {"filter": json.dumps({"predicates": predicates})} if predicates else {}
        while True:
            page = self.call(method, page_size=_PAGE_SIZE, **query)
            yield from page.get(key, [])
            if not page.get("next_page_token"):
                return
            query["page_token"] = page["next_page_token"]

    def _usable(self, namespace: str | None) -> str | None:
        try:
            multi_user = self.call(self.client.healthzs.healthz_service_get_healthz).get("multi_user")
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

    def _refusal(self, status: int, body: str) -> RlhfError:
        answer = _record(body)
        # The upload endpoints word their errors differently from the rest.
        words = answer and (answer.get("message") or answer.get("error_message"))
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
        if isinstance(cause, urllib3.exceptions.ResponseError):  # Redirected without end.
            return self._web_page()
        if cause.args and isinstance(cause.args[0], ssl.SSLCertVerificationError):
            reason = cause.args[0].verify_message.rstrip(".")
            return InputError(
                f"The certificate of {self.host} is not trusted: {reason}. Give its authority in --ca-file."
            )
        return UnavailableError(f"Cannot reach {self.host}: {first_line(cause.__cause__ or cause)}.")

    def _web_page(self) -> InputError:
        return InputError(f"{self.host} answers with a web page, probably for logging in. Check --host. {_SIGN_IN}")


class _Client(kfp.Client):  # type: ignore[misc]
    def _load_context_setting_or_default(self) -> None:
        # The SDK would send the cookies in ~/.config/kfp to any host. With no namespace, it would write a pod's there.
        self._context_setting = {"namespace": "unused"}


@dataclass(frozen=True)
class _Credential:
    file: Path | None
    variable: str

    def read(self) -> str | None:
        try:
            value = (self.file.read_text("latin-1") if self.file else os.environ.get(self.variable, "")).strip()
        except OSError as error:
            raise InputError(f"Cannot read {self.file}: {error.strerror}.") from None
        # The HTTP library's own complaint would quote the value.
        if (self.file and not value) or not (value.isascii() and value.isprintable()):
            raise InputError(f"{self.file or self.variable} must hold the credential alone, as one line of ASCII.")
        return value or None


@dataclass
class _Token(TokenCredentialsBase):  # type: ignore[misc]
    source: _Credential

    def refresh_api_key_hook(self, config: Any) -> None:
        """Called for each request. Kubernetes replaces a projected token within hours, and a wait can last days."""
        config.api_key["authorization"] = self.get_token()

    def get_token(self) -> str:
        return (self.source.read() or "").removeprefix("Bearer ")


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


def _record(body: str | bytes) -> KfpObject | None:
    try:
        answer = json.loads(body)
    except ValueError:
        return None
    return answer if isinstance(answer, dict) else None
