"""Telling a webhook how a run ended."""

import os
import re
import time

from kfp_rlhf.components.launch.shapes import Endpoint, Name
from kfp_rlhf.trainer.config import Settings
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.store.runs import Result

WEBHOOK_VARIABLE = "RLHF_WEBHOOK"
_PAUSES = (0, 1, 4)


class NotifySettings(Settings):
    """Where a run's outcome goes."""

    webhook: Endpoint | None = None
    """An address to POST the outcome to, as JSON. The variable RLHF_WEBHOOK overrides it."""
    secret: Name | None = None
    """On a cluster, a Secret whose key RLHF_WEBHOOK holds the address, for one that must stay out of the YAML."""


def holds_a_key(address: str) -> bool:
    """In its user part or its query, or as a long word in its path, which is where chat services put one."""
    return public(address) != address or bool(re.search(r"//[^/]*/.*[A-Za-z0-9]{20}", address))


def notify(result: Result, webhook: str | None) -> None:
    """A webhook that is down does not change the outcome. Its address may be a secret, so it is not logged."""
    import requests

    if not (address := os.environ.get(WEBHOOK_VARIABLE) or webhook):
        return
    if result.failed_step:  # A step's error may quote a row, a reply or a judge.
        reason = f"The step {result.failed_step} failed with exit code {result.exit_code}. The report has the cause."
        result = result.model_copy(update={"reasons": [reason]})
    # Chat services show `text`, and read these three characters in it as markup.
    text = " ".join([f"{result.name}: {result.outcome}.", *result.reasons])
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            status = requests.post(address, json=result.summary() | {"text": text}, timeout=20).status_code
        except (requests.RequestException, ValueError) as error:
            problem = type(error).__name__
            continue
        if status < 300:
            return
        problem = f"HTTP {status}"
        if status < 500 and status != 429:
            break
    say(f"The webhook was not told the outcome: {problem}.")
