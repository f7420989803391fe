"""What torchrun starts in each process: `python -m kfp_rlhf.trainer STAGE SETTINGS_AS_JSON`."""

import json
import os
import sys

from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.failure import recording_failure
from kfp_rlhf.trainer.gpus import GPUS_VARIABLE
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.signals import leave_with_parent
from kfp_rlhf.trainer.stages import execute, tune_host_memory

SETTINGS_VARIABLE = "RLHF_SETTINGS"
FROM_VARIABLE = "-"  # In place of the settings, it says that they are in that variable.


def main(stage: str, settings: str) -> None:
    leave_with_parent()
    if settings == FROM_VARIABLE:
        settings = os.environ.pop(SETTINGS_VARIABLE)
    with recording_failure():
        if stage == "bench":
            tune_host_memory()
            from kfp_rlhf.trainer.bench.measure import measure

            measure(**json.loads(settings))
        elif (job := Job.plan(STAGES[stage].parse(json.loads(settings), where=stage))).output.finished() is None:
            execute(job, int(os.environ.get(GPUS_VARIABLE, 0)))
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
