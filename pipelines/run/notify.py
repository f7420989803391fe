"""Telling a webhook how a run ended."""

import os
import queue
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import urljoin

from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store.runs import Result

WEBHOOK_VARIABLE = "RLHF_WEBHOOK"
_PAUSES = (0, 1, 4)
_SECONDS_A_TRY = 20.0
_MOST_REDIRECTS = 5


class _Problem(NamedTuple):
    text: str
    may_pass: bool = False


def notify(result: Result, webhook: str | None, finish_failed: bool = False) -> None:
    """A webhook that is down does not change the outcome. Its address is a secret, so it is not logged."""
    if not (address := (os.environ.get(WEBHOOK_VARIABLE) or webhook or "").strip()):
        return
    notice = _notice(result, finish_failed)
    for pause in _PAUSES:
        time.sleep(pause)
        problem = _post_in_time(address, notice)
        if problem is None or not problem.may_pass:
            break
    if problem:
        log.info(f"The webhook was not told the outcome: {problem.text}.")


def _notice(result: Result, finish_failed: bool) -> dict[str, Any]:
    """An error may quote a row, a reply, a judge or a file's name, so none is sent. A gate's reasons are figures."""
    reasons = result.reasons
    if result.failed_step or finish_failed:
        step = f"The step {result.failed_step} failed with exit code {result.exit_code}."
        reasons = [f"{step} The {'report' if result.report else 'log'} has the cause."] if result.failed_step else []
        reasons += ["The step finish could not store the run's result. Its log has the cause."] if finish_failed else []
    # Chat services show `text`, and read these three characters in it as markup.
    text = " ".join([f"{result.name}: {result.outcome}.", *reasons])
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return result.summary() | {"reasons": reasons, "text": text}


def _post_in_time(address: str, notice: dict[str, Any]) -> _Problem | None:
    """In a thread, since a socket's timeout starts again with each byte that trickles in."""
    answers: queue.SimpleQueue[_Problem | None] = queue.SimpleQueue()

    def post() -> None:
        try:
            answers.put(_post(address, notice))
        except Exception as error:  # Its text would quote the address.
            answers.put(_Problem(type(error).__name__, may_pass=True))

    threading.Thread(target=post, daemon=True).start()
    try:
        return answers.get(timeout=_SECONDS_A_TRY)
    except queue.Empty:
        return _Problem(f"it gave no answer in {_SECONDS_A_TRY:g} s", may_pass=True)


def _post(address: str, notice: dict[str, Any]) -> _Problem | None:
    """Left to itself, requests follows a 301 to any host, and with a GET that has no body."""
    import requests

    # With no `auth`, requests would send a password from ~/.netrc, even in place of the address's own.
    login = requests.utils.get_auth_from_url(address)
    auth = login if any(login) else lambda request: request
    for _ in range(1 + _MOST_REDIRECTS):
        with requests.post(
            address, json=notice, auth=auth, timeout=_SECONDS_A_TRY, allow_redirects=False, stream=True
        ) as answer:
            status = answer.status_code
        if not answer.is_redirect:
            return None if status < 300 else _Problem(f"HTTP {status}", may_pass=status >= 500 or status == 429)
        moved = urljoin(address, answer.headers["Location"])
        if not _is_same_server(address, moved):
            return _Problem(f"it redirects to another server (HTTP {status}). If you trust that one, give its address")
        address = moved
    return _Problem("it redirects without end")


def _is_same_server(address: str, moved: str) -> bool:
    """The same host and port, or that host's https in place of its http."""
    from urllib3.util import parse_url  # The parser that requests connects by.

    old, new = parse_url(address), parse_url(moved)
    usual = 443 if old.scheme == "https" else 80
    same_port = old.scheme == new.scheme and (old.port or usual) == (new.port or usual)
    return old.host == new.host and (same_port or (old.scheme, new.scheme) == ("http", "https"))
