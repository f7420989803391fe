"""torchrun for the trainer: `python -m kfp_rlhf.trainer.torchrun [TORCHRUN OPTIONS] STAGE SETTINGS_AS_JSON`.

A worker that fails says why. This leaves out the page of tracebacks that torchrun would print after it.
"""

import argparse
import logging
import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.failure import record_failure, recording_failure
from kfp_rlhf.trainer.loopback import LOOPBACK, host_store
from kfp_rlhf.trainer.shortage import LESS_MEMORY
from kfp_rlhf.trainer.signals import PARENT_VARIABLE, leave_with_parent


def main(arguments: list[str]) -> None:
    *options, stage, settings = arguments
    # torch 2.11 has no such flag, and always waits 30 seconds. Later releases also read it from this variable.
    for option in [option for option in options if option.startswith("--shutdown-timeout=")]:
        options.remove(option)
        os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = option.partition("=")[2]
    logging.disable(logging.ERROR)
    # torchrun would read `$$` and `${local_rank}` in an argument as its own macros.
    settings = settings.replace("$", "\\u0024")
    leave_with_parent()
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    with recording_failure():
        try:
            _run(run.parse_args([*options, "--module", "kfp_rlhf.trainer", stage, settings]))
        except ChildFailedError as error:
            _record_death(stage, error)
            sys.exit(1)
        except SignalException as signal:
            sys.exit(128 + signal.sigval)


def _run(options: argparse.Namespace) -> None:
    """The processes of one node meet on its loopback interface, whatever address an operator has given."""
    if options.nnodes in ("1", "1:1"):
        store = host_store(LOOPBACK)  # It serves until this function returns.
        options.standalone, options.rdzv_backend = False, "static"
        options.rdzv_endpoint, options.local_addr = f"{LOOPBACK}:{store.port}", LOOPBACK
    run.run(options)


def _record_death(stage: str, error: ChildFailedError) -> None:
    """A worker that a signal ended could not say so, and its peers say only that they lost it."""
    # Within a second, the order is not known. torchrun itself sends SIGTERM to those that are left.
    worker = min(error.failures.values(), key=lambda w: (w.timestamp, w.signal_name() == "SIGTERM", w.exitcode))
    if worker.signal_name() == "SIGKILL":
        how = f"was killed, perhaps for lack of memory. If so, {LESS_MEMORY}"
    else:
        how = f"was ended by {worker.signal_name()}" if worker.exitcode < 0 else f"exited with {worker.exitcode}"
    came_first = worker.exitcode < 0 and worker.signal_name() != "SIGTERM"
    record_failure(RlhfError(f"A process of {stage} {how}. The same command resumes."), came_first)


if __name__ == "__main__":
    main(sys.argv[1:])
