"""Download a data file from a web address."""

from pathlib import Path

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.patience import Outage, Patience, is_outage

_TIMEOUT_SECONDS = 60


def download(url: str, path: Path) -> Path:
    Patience("Check the address and the network, or try again later.").outlast(lambda: _get(url, path))
    return path


def _get(url: str, path: Path) -> None:
    """Errors never quote the library's own, which hold the address with its signature."""
    import requests

    failed = f"Cannot download {public(url)}"
    try:
        with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
            answer = f"{failed}: the server answered {response.status_code} {response.reason}"
            if is_outage(response.status_code):
                raise Outage(answer)
            if not response.ok:
                raise InputError(f"{answer}. Check the address, and that it needs no login.")
            file.writelines(response.iter_content(1 << 20))
    except requests.exceptions.SSLError:
        raise InputError(
            f"{failed}: no trusted TLS connection could be made. "
            "If a private authority signed the server's certificate, name its file in REQUESTS_CA_BUNDLE."
        ) from None
    except ValueError:
        raise InputError(f"{failed}: it is not a valid address. Check its host and port.") from None
    except requests.RequestException as error:
        raise Outage(f"{failed}: the connection failed ({type(error).__name__})") from None
