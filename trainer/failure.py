"""How a process tells its launcher why it failed. torchrun turns every exit code into 1, so it takes a file.

In a pod that file is the container's termination message.
"""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kfp_rlhf.trainer.errors import RlhfError, error_for, first_line

FAILURE_FILE_VARIABLE = "RLHF_FAILURE_FILE"
_MOST_BYTES = 3000  # Kubernetes cuts a termination message at 4,096 bytes, or fewer in a pod of many containers.


@contextlib.contextmanager
def recording_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, RlhfError):
            record_failure(RlhfError(f"{type(error).__name__}: {first_line(error)}"))
            raise
        if not record_failure(error):
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def record_failure(error: RlhfError) -> bool:
    """The first failure is the cause and is kept. Later ones are its consequences. False if no launcher listens."""
    if not (path := os.environ.get(FAILURE_FILE_VARIABLE)):
        return False
    message = str(error)
    while len(json.dumps(message)) > _MOST_BYTES:
        part = len(message) // 3  # The cause comes first in a message, and the remedy last.
        message = f"{message[:part]} ... {message[-part:]}"
    with Path(path).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_size == 0:
            file.write(json.dumps({"exit_code": error.exit_code, "message": message}) + "\n")
    return True


def read_failure(text: str) -> RlhfError | None:
    """The cause in a failure file's text. A process that was killed leaves none."""
    try:
        return error_for(**json.loads(text.partition("\n")[0]))
    except (ValueError, TypeError):
        return None
