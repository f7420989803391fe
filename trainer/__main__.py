"""One process of a stage: `python -m kfp_rlhf.trainer STAGE SETTINGS_AS_JSON`.

In place of the settings, the launcher and torchrun give `@FILE`, with the job that they have planned already.
"""

import sys

from kfp_rlhf.trainer.runtime.console import log_to_console
from kfp_rlhf.trainer.runtime.failure import recording_failure
from kfp_rlhf.trainer.runtime.handoff import is_handoff, take_over
from kfp_rlhf.trainer.runtime.signals import leave_with_parent
from kfp_rlhf.trainer.stages import planned_work, tune_host_memory


def main(stage: str, settings: str) -> None:
    log_to_console()
    leave_with_parent()
    tune_host_memory()
    with recording_failure():
        work = take_over(settings) if is_handoff(settings) else planned_work(stage, settings)
        work()
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:  # The launcher tells the user.
        sys.exit(130)
