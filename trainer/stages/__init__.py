"""The stages. Each is a function `(job, folder) -> metrics`, in a module of its name, that writes to `folder`.

This module imports no torch: a stage's own is imported only when there is work to do.
"""

import contextlib
import importlib
import os
import time

from kfp_rlhf.trainer.config import PpoSettings, StageSettings
from kfp_rlhf.trainer.extras import require_extras
from kfp_rlhf.trainer.gpus import require_gpus
from kfp_rlhf.trainer.heartbeat import heartbeat
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.rl import on_ray
from kfp_rlhf.trainer.shortage import explaining_shortages
from kfp_rlhf.trainer.store.scratch import scratch_folder


def execute(job: Job[StageSettings], gpus: int = 0) -> None:
    """Do a job's work, alone or as one of torchrun's processes, of which the first publishes."""
    tune_host_memory()
    require_gpus(gpus)
    name = job.settings.stage
    is_leader = "LOCAL_RANK" not in os.environ or os.environ["RANK"] == "0"
    require_extras(job.settings)
    if isinstance(job.settings, PpoSettings) and job.settings.placement == "ray" and not is_leader:
        on_ray.lend_pod(job.settings)
        return
    with heartbeat(), job.output.claimed() if is_leader else contextlib.nullcontext(), explaining_shortages():
        started, folder = time.monotonic(), scratch_folder()
        metrics = getattr(importlib.import_module(f"{__name__}.{name}"), name)(job, folder)
        if is_leader:
            metrics["seconds"] = time.monotonic() - started
            job.output.publish(folder, metrics)


def tune_host_memory() -> None:
    """Torch reads these once, so they must be set before it first computes. A user's own values stand."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # On a CPU, page faults otherwise take a third of a step.
    # oneDNN and its wrapper each keep 1,024 bf16 kernels, one for each shape. Packed passes seldom repeat a shape, and
    # the kernels then hold gigabytes.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
