"""Passes work that one process has planned to those that it starts on the same machine."""

from collections.abc import Callable
from pathlib import Path

import cloudpickle

from kfp_rlhf.trainer.store import scratch_folder

Work = Callable[[], None]

_MARK = "@"


def hand_over(work: Work) -> str:
    """Gives an argument for `take_over`. It names a file that only this user can read, and that lasts as we do."""
    file = scratch_folder() / "work.pickle"
    file.write_bytes(cloudpickle.dumps(work))
    return f"{_MARK}{file}"


def is_handoff(argument: str) -> bool:
    return argument.startswith(_MARK)


def take_over(argument: str) -> Work:
    work: Work = cloudpickle.loads(Path(argument.removeprefix(_MARK)).read_bytes())
    return work
