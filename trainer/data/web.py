"""Download a data file from a web address."""

import re
import threading
from concurrent.futures import Future, wait
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.readers.compression import CutShort, open_bytes
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.redact import redact_uri
from kfp_rlhf.trainer.store.retry import Outage, Retrier, is_outage, request_timeout

if TYPE_CHECKING:
    import requests

_CHUNK = 1 << 20
_WHOLE = (HTTPStatus.OK, HTTPStatus.NON_AUTHORITATIVE_INFORMATION)
_NOT_YET = (HTTPStatus.ACCEPTED, HTTPStatus.PARTIAL_CONTENT)
# OpenSSL's reasons for a server that is the wrong one. With any other, the connection broke.
_UNTRUSTED = re.compile(r"\[SSL: \w*(CERTIFICATE|VERSION|UNSUPPORTED_PROTOCOL|HANDSHAKE_FAILURE)")


class _Address(NamedTuple):
    full: str
    shown: str  # What messages and manifests call it, without its secrets.


def download(address: str, path: Path, shown: str | None = None) -> Path:
    url = _Address(address, shown or redact_uri(address))
    Retrier("Check the address and the network, or try again later.").retry(lambda: _attempt(url, path))
    return path


def _attempt(url: _Address, path: Path) -> None:
    response = _fetch(url, path)
    if response.raw.length_remaining is None and not response.raw.chunked:
        # Such a body ends when its connection does, so only a second copy can show that it was whole.
        size, response = path.stat().st_size, _fetch(url, path)
        if not size or path.stat().st_size != size:
            raise Outage(f"Cannot download {url.shown}: the answer gives no length, and seems to be cut short")
    if response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip"):
        _decode(url, path)


def _fetch(url: _Address, path: Path) -> "requests.Response":
    """A socket's timeout starts again with each byte, so the transfer runs in a thread while its rate is watched."""
    timeout, before = request_timeout(), 0
    outcome: Future[requests.Response] = Future()

    def transfer() -> None:
        try:
            outcome.set_result(_get(url, file, timeout))
        except BaseException as error:
            outcome.set_exception(error)

    with path.open("wb") as file:  # Once it is closed, a thread that was left behind fails at its next write.
        threading.Thread(target=transfer, daemon=True).start()
        while not wait([outcome], timeout).done:
            if file.tell() - before < limits.DOWNLOAD_RATE * timeout:
                raise Outage(
                    f"Cannot download {url.shown}: the server is silent, or slower than the limit of "
                    f"{limits.DOWNLOAD_RATE:,} bytes a second"
                )
            before = file.tell()
        return outcome.result()


def _get(url: _Address, file: BinaryIO, timeout: float) -> "requests.Response":
    """Errors never quote the library's own, which hold the address with its signature."""
    import requests
    import urllib3

    failed = f"Cannot download {url.shown}"
    try:
        with requests.Session() as session:
            session.max_redirects = limits.REDIRECTS
            session.headers["Accept-Encoding"] = "gzip"
            session.hooks["response"].append(_skip_body_of_redirect)
            with session.get(url.full, stream=True, timeout=timeout) as response:
                answer = f"{failed}: the server answered {response.status_code} {response.reason}"
                if is_outage(response.status_code) or response.status_code in _NOT_YET:
                    raise Outage(answer)
                if response.status_code not in _WHOLE:
                    raise InputError(f"{answer}. Check the address, and that it needs no login.")
                _check_size(url, response.raw.length_remaining or 0)
                while chunk := response.raw.read1(_CHUNK, decode_content=False):
                    _check_size(url, file.tell() + len(chunk))
                    file.write(chunk)
                if response.raw.length_remaining:
                    raise Outage(f"{failed}: the connection failed (IncompleteRead)")
                return response
    except requests.TooManyRedirects:
        raise InputError(
            f"{failed}: it redirects more often than the limit of {limits.REDIRECTS}. Give the file's own address."
        ) from None
    except ValueError:
        raise InputError(f"{failed}: it is not a valid address. Check its host and port.") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        if isinstance(error, requests.exceptions.SSLError) and _UNTRUSTED.search(str(error)):
            raise InputError(
                f"{failed}: no trusted TLS connection could be made. "
                "If a private authority signed the server's certificate, name its file in REQUESTS_CA_BUNDLE."
            ) from None
        raise Outage(f"{failed}: the connection failed ({type(error).__name__})") from None


def _skip_body_of_redirect(response: "requests.Response", **_: Any) -> None:
    """requests would read it into memory, however long it is."""
    if response.is_redirect:
        response.close()


def _check_size(url: _Address, size: int) -> None:
    if size > limits.DOWNLOAD_SIZE:
        raise InputError(
            f"{url.shown} is larger than the limit of {limits.DOWNLOAD_SIZE >> 30} GiB for a download. "
            "Give it as a local file, or in S3."
        )


def _decode(url: _Address, path: Path) -> None:
    """urllib3 would do it, but with no bound, and it takes a gzip stream that is cut short for a whole one."""
    packed = path.replace(path.with_suffix(".gz"))
    try:
        with open_bytes(url.shown, packed) as content, path.open("wb") as file:
            while chunk := content.read(_CHUNK):
                _check_size(url, file.tell() + len(chunk))
                file.write(chunk)
    except CutShort:
        raise Outage(f"Cannot download {url.shown}: the answer's gzip is cut short or damaged") from None
    finally:
        packed.unlink()
