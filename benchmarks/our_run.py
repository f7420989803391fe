"""The first steps of one long run of ours, as the stage's command would make them.

python benchmarks/our_run.py STAGE SETTINGS_AS_JSON STEPS RESULT.json
"""

import json
import sys
from pathlib import Path

from kfp_rlhf.trainer.config import STAGES, Metrics
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.runtime.live_log import LiveLog
from kfp_rlhf.trainer.stages import execute


def main(stage: str, settings: str, count: str, result: str) -> None:
    update = LiveLog.update

    def update_or_leave(log: LiveLog, steps: list[Metrics], last: bool) -> None:
        update(log, steps, last)
        if len(steps) == int(count):
            import torch  # The stage sets torch's environment before it imports it.

            Path(result).write_text(json.dumps({"steps": steps, "gpu_bytes": torch.cuda.max_memory_allocated()}))
            sys.exit()

    LiveLog.update = update_or_leave  # type: ignore[method-assign, assignment]
    execute(Job.plan(STAGES[stage].parse(json.loads(settings), where=stage)))


if __name__ == "__main__":
    main(*sys.argv[1:])
