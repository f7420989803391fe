"""Reads records of the past. One that is damaged is named and left out, so that it blocks no command."""

import functools
from typing import TypeVar

from kfp_rlhf.trainer.errors import Damaged
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import Versioned

R = TypeVar("R", bound=Versioned)

DAMAGED = "damaged"


def read_if_whole(kind: type[R], location: Location, name: str) -> R | None:
    try:
        return kind.read(location, name)
    except Damaged as error:
        warn_once(f"{error} It is left out. Restore it, or have `rlhf repair` set it aside.")
        return None


def set_aside_if_damaged(kind: type[Versioned], root: Location, name: str) -> bool:
    """Move a damaged record to `damaged/` under the root."""
    try:
        kind.read(root, name)
    except Damaged:
        (root / DAMAGED).write(name, root.read(name) or b"")
        root.delete([name])
        return True
    return False


@functools.cache
def warn_once(message: str) -> None:
    log.info(message)
