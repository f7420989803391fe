"""What all requests to the Hugging Face hub share: how a revision is written, and how an outage is waited out."""

import contextlib
import errno
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from kfp_rlhf.trainer.errors import NO_ROOM, InputError, RlhfError, first_line
from kfp_rlhf.trainer.store.retry import Outage, Retrier, is_outage, request_timeout

T = TypeVar("T")

MAIN = "main"
_REMEDY = "Check the network and HF_ENDPOINT, or try again later."
_SMALL_BYTES = 10 << 20  # The client resumes a larger download by itself.
_TELEMETRY = "/api/agent-harnesses"


class Revision(NamedTuple):
    """Written as `REF`, `COMMIT` or `REF@COMMIT`. The last says which branch or tag a commit was resolved from."""

    ref: str = MAIN
    commit: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        ref, _, last = text.rpartition("@")
        return cls(ref or MAIN, last) if re.fullmatch("[0-9a-f]{40}", last) else cls(text or MAIN)

    def kept(self, earlier: "Revision") -> Self:
        """Returns this revision with the earlier one's commit, if both name the same branch or tag."""
        return self._replace(commit=self.commit or earlier.commit) if self.ref == earlier.ref else self

    def __str__(self) -> str:
        return self.commit if self.commit and self.ref == MAIN else "@".join(filter(None, self))


@contextlib.contextmanager
def waiting_out_outages(subject: str) -> Iterator[None]:
    """Inside, each request of `huggingface_hub` is repeated until it is answered. If one never is, the block fails.

    The libraries have retries and time limits of their own. When those run out, they answer from an older copy in
    their cache, or take a file to be absent. So an outage is dealt with below them, in their HTTP client.
    """
    from huggingface_hub.utils import get_session, httpx  # type: ignore[attr-defined]

    client, retrier = get_session(), Retrier(_REMEDY)
    send, failed = client.send, f"Cannot read {subject}"
    failures: list[RlhfError] = []

    def attempt(request: Any, options: dict[str, Any]) -> Any:
        request.extensions["timeout"] = httpx.Timeout(request_timeout()).as_dict()
        try:
            response = send(request, **options)
            if is_outage(response.status_code) or response.is_server_error:
                response.close()
                raise Outage(f"{failed}: the hub answered {response.status_code}")
            if int(response.headers.get("Content-Length", _SMALL_BYTES)) < _SMALL_BYTES:
                response.read()
            return response
        except httpx.RequestError as error:
            if isinstance(error, httpx.UnsupportedProtocol) or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise InputError(f"{failed}: {first_line(error)}. Check HF_ENDPOINT and SSL_CERT_FILE.") from None
            raise Outage(f"{failed}: the connection to the hub failed ({type(error).__name__})") from None

    def send_with_retries(request: Any, **options: Any) -> Any:
        if request.url.path.endswith(_TELEMETRY):
            return send(request, **options)
        if failures:
            raise failures[0]
        try:
            return retrier.retry(lambda: attempt(request, options))
        except RlhfError as error:
            failures.append(error)
            raise

    vars(client)["send"] = send_with_retries
    try:
        yield
    except Exception:
        if not failures:
            raise
    finally:
        vars(client)["send"] = send
    if failures:
        raise failures[0]


def ask_hub(subject: str, call: Callable[[], T]) -> T:
    """Calls `huggingface_hub` or `datasets`, and retries through outages. A refusal by the hub is an InputError."""
    from huggingface_hub import errors, is_offline_mode
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    failed = f"Cannot read {subject}"

    def attempt() -> T:
        try:
            with waiting_out_outages(subject):
                return call()
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.RevisionResolutionError) as error:
            if is_offline_mode():
                raise InputError(
                    f"{failed}: HF_HUB_OFFLINE is set, and the hub's cache lacks it. Unset that."
                ) from None
            answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if isinstance(answer, errors.RevisionNotFoundError):
                raise InputError(f"{failed}: it has no such revision. Give a branch, a tag or a commit.") from None
            if isinstance(answer, errors.HfHubHTTPError):
                raise InputError(
                    f"{failed}: the hub answered {answer.response.status_code}. "
                    "Check the name, and set HF_TOKEN if it is private or gated."
                ) from None
            raise Outage(f"{failed}: {first_line(answer or error)}") from None
        except errors.OfflineModeIsEnabled:
            raise InputError(f"{failed}: HF_HUB_OFFLINE is set. Unset it, or give a local copy.") from None
        # A transfer that broke off, or a proxy's own page in place of the answer. Xet fails with a RuntimeError.
        except (httpx.HTTPError, json.JSONDecodeError, errors.XetDownloadError, OSError, RuntimeError) as error:
            if isinstance(error, OSError) and error.errno in (*NO_ROOM, errno.EACCES, errno.EROFS):
                raise InputError(f"{failed}: {error}. Give HF_HOME and RLHF_CACHE folders that have room.") from None
            raise Outage(f"{failed}: the hub's answer was incomplete ({type(error).__name__})") from None

    return Retrier(_REMEDY).retry(attempt)
