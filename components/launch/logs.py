"""Shows what a job's pods print."""

import re

from kfp_rlhf.components.launch.api import Api
from kfp_rlhf.components.launch.diagnosis import Fault
from kfp_rlhf.trainer.log import log

_LAST_LINES = 20
_CLOCK = re.compile(r"^\d\d:\d\d:\d\d ")  # The trainer's time stamp. Our log adds its own.


class LogStream:
    """Polls a pod's log for new lines, so that there is no connection to drop."""

    def __init__(self, api: Api, container: str) -> None:
        self._api, self._container = api, container
        self._since: dict[str, str] = {}
        self._shown: set[str] = set()

    def advance(self, pod: str) -> None:
        text = self._api.log(pod, container=self._container, timestamps="true", **self._since)
        lines = [line for line in (text or "").split("\n")[:-1] if line[:1].isdigit()]  # The last piece is unfinished.
        for line in lines:
            if line not in self._shown:
                log.info(_CLOCK.sub("", line.partition(" ")[2]))
        if lines:
            # The server counts in whole seconds, so the next answer repeats the last second of this one.
            stamp = lines[-1].partition(" ")[0]
            self._since, self._shown = {"sinceTime": re.sub(r"\.\d+", "", stamp)}, set(lines)

    def last_lines(self, fault: Fault) -> str:
        """A paragraph to follow a fault's text, or nothing when the log is gone."""
        container, previous = fault.container or self._container, str(fault.restarted).lower()
        text = self._api.log(fault.pod, container=container, tailLines=str(_LAST_LINES), previous=previous)
        return "".join(["\nIts last lines:", *(f"\n  {line}" for line in text.splitlines())]) if text else ""
