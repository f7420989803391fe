"""Download a data file from a web address."""

from http import HTTPStatus
from pathlib import Path

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.location import public

_TIMEOUT_SECONDS = 60


def download(url: str, path: Path) -> Path:
    """Errors never quote the library's own, which hold the address with its signature."""
    import requests

    failed = f"Cannot download {public(url)}"
    try:
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
            answer = f"{failed}: the server answered {response.status_code} {response.reason}."
            if is_outage(response.status_code):
                raise RlhfError(f"{answer} Try again later.")
            if not response.ok:
                raise InputError(f"{answer} Check the address, and that it needs no login.")
            file.writelines(response.iter_content(1 << 20))
    except requests.exceptions.SSLError:
        raise InputError(
            f"{failed}: no trusted TLS connection could be made. "
            "If a private authority signed the server's certificate, name its file in REQUESTS_CA_BUNDLE."
        ) from None
    except ValueError:
        raise InputError(f"{failed}: it is not a valid address. Check its host and port.") from None
    except requests.RequestException as error:
        raise RlhfError(
            f"{failed}: the connection failed ({type(error).__name__}). Check the address and the network."
        ) from None
    return path


def is_outage(status: int) -> bool:
    """Whether an HTTP status is one that a retry may outlast."""
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in (
        HTTPStatus.REQUEST_TIMEOUT,
        HTTPStatus.TOO_MANY_REQUESTS,
    )
