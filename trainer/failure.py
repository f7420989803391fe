"""How a process tells its launcher why it failed. torchrun turns every exit code into 1, so it takes a file."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kfp_rlhf.trainer.errors import RlhfError, error_for, first_line

FAILURE_FILE_VARIABLE = "RLHF_FAILURE_FILE"


@contextlib.contextmanager
def recording_failure() -> Iterator[None]:
    """Each failing process appends a line. The first is the cause, and later ones are its consequences."""
    path = os.environ.get(FAILURE_FILE_VARIABLE)
    try:
        yield
    except Exception as error:
        explained = error if isinstance(error, RlhfError) else RlhfError(f"{type(error).__name__}: {first_line(error)}")
        if path:
            with Path(path).open("a") as file:
                file.write(json.dumps({"exit_code": explained.exit_code, "message": str(explained)}) + "\n")
        if explained is not error:
            raise
        if not path:
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(explained.exit_code)


def read_failure(text: str) -> RlhfError | None:
    """The cause in a failure file's text. A process that was killed leaves none."""
    try:
        return error_for(**json.loads(text.partition("\n")[0]))
    except (ValueError, TypeError):
        return None
