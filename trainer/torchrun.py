"""torchrun for the trainer: `python -m kfp_rlhf.trainer.torchrun [TORCHRUN OPTIONS] STAGE SETTINGS_AS_JSON`.

It plans the job once for all ranks of its node. A rank that fails says why, so this leaves out the page of
tracebacks that torchrun would print after it.
"""

import argparse
import logging
import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.runtime.console import log_to_console
from kfp_rlhf.trainer.runtime.failure import record_failure, recording_failure
from kfp_rlhf.trainer.runtime.handoff import hand_over, is_handoff
from kfp_rlhf.trainer.runtime.out_of_memory import LESS_MEMORY
from kfp_rlhf.trainer.runtime.rendezvous import host_store
from kfp_rlhf.trainer.runtime.signals import PARENT_VARIABLE, leave_with_parent
from kfp_rlhf.trainer.stages import planned_work

LOOPBACK = "127.0.0.1"


def main(arguments: list[str]) -> None:
    *options, stage, settings = arguments
    # torch 2.11 has no such flag, and always waits 30 seconds. Later releases also read it from this variable.
    for option in [option for option in options if option.startswith("--shutdown-timeout=")]:
        options.remove(option)
        os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = option.partition("=")[2]
    log_to_console()
    leave_with_parent()
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    with recording_failure():
        handoff = settings if is_handoff(settings) else hand_over(planned_work(stage, settings))
        logging.disable(logging.ERROR)
        try:
            # torchrun reads `$` in an argument as the start of a macro, and `$$` as one `$`.
            run_ranks(run.parse_args([*options, "--module", "kfp_rlhf.trainer", stage, handoff.replace("$", "$$")]))
        except ChildFailedError as error:
            _record_death(stage, error)
            sys.exit(1)
        except SignalException as signal:
            sys.exit(128 + signal.sigval)


def run_ranks(options: argparse.Namespace) -> None:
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
