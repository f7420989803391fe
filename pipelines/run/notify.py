"""Tells a webhook how a run ended."""

import os
import threading
from concurrent.futures import Future
from typing import Any
from urllib.parse import urljoin

import requests
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed
from urllib3.util import parse_url

from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.redact import without_slice_value
from kfp_rlhf.trainer.store import Result
from kfp_rlhf.trainer.store.retry import Outage

WEBHOOK_VARIABLE = "RLHF_WEBHOOK"
_PAUSES = (1, 4)  # The seconds before each retry.
_SECONDS_A_TRY = 20.0
_MOST_REDIRECTS = 5


def notify(result: Result, webhook: str | None, finish_failed: bool = False) -> None:
    """A webhook that is down does not change the outcome. Its address is a secret, so it is not logged."""
    if not (address := (os.environ.get(WEBHOOK_VARIABLE) or webhook or "").strip()):
        return
    wait, stop = wait_chain(*map(wait_fixed, _PAUSES)), stop_after_attempt(1 + len(_PAUSES))
    retrying = Retrying(retry=retry_if_exception_type(Outage), wait=wait, stop=stop, reraise=True)
    try:
        retrying(_deliver, address, _notice(result, finish_failed))
    except (Outage, RlhfError) as error:
        log.info(f"The webhook was not told the outcome: {error}.")


def _notice(result: Result, finish_failed: bool) -> dict[str, Any]:
    """The body to send. It has a gate's reasons but no slice's value, and no error's text, which may quote a row."""
    reasons = list(map(without_slice_value, result.reasons))
    if (result.failed_step and not result.cancelled) or finish_failed:
        step = f"The step {result.failed_step} failed with exit code {result.exit_code}."
        reasons = [f"{step} The {'report' if result.report else 'log'} has the cause."] if result.failed_step else []
        reasons += ["The step finish could not store the run's result. Its log has the cause."] if finish_failed else []
    # Chat services show `text`, and read these three characters in it as markup.
    text = " ".join([f"{result.name}: {result.outcome}.", *reasons])
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return result.summary() | {"reasons": reasons, "text": text}


def _deliver(address: str, notice: dict[str, Any]) -> None:
    """Posts in a thread to limit the time, since a socket's timeout starts again with each byte that trickles in."""
    delivery: Future[None] = Future()

    def post() -> None:
        try:
            _post(address, notice)
            delivery.set_result(None)
        except Exception as error:  # A library's message would quote the address.
            delivery.set_exception(error if isinstance(error, Outage | RlhfError) else Outage(type(error).__name__))

    threading.Thread(target=post, daemon=True).start()
    try:
        delivery.result(_SECONDS_A_TRY)
    except TimeoutError:
        raise Outage(f"it gave no answer in {_SECONDS_A_TRY:g} s") from None


def _post(address: str, notice: dict[str, Any]) -> None:
    """Follows redirects itself, because requests would follow a 301 to any host, and with a GET that has no body."""
    # With no `auth`, requests would send a password from ~/.netrc, even in place of the address's own.
    login = requests.utils.get_auth_from_url(address)
    auth = login if any(login) else lambda request: request
    for _ in range(1 + _MOST_REDIRECTS):
        with requests.post(
            address, json=notice, auth=auth, timeout=_SECONDS_A_TRY, allow_redirects=False, stream=True
        ) as answer:
            status = answer.status_code
        if status < 300:
            return
        if not answer.is_redirect:
            raise (Outage if status >= 500 or status == 429 else RlhfError)(f"HTTP {status}")
        moved = urljoin(address, answer.headers["Location"])
        if not _is_same_server(address, moved):
            raise RlhfError(f"it redirects to another server (HTTP {status}). If you trust that one, give its address")
        address = moved
    raise RlhfError("it redirects without end")


def _is_same_server(address: str, moved: str) -> bool:
    """The same host and port, or that host's https in place of its http."""
    old, new = parse_url(address), parse_url(moved)  # requests connects by this parser.
    usual = 443 if old.scheme == "https" else 80
    same_port = old.scheme == new.scheme and (old.port or usual) == (new.port or usual)
    return old.host == new.host and (same_port or (old.scheme, new.scheme) == ("http", "https"))
