"""What the stages do. Each is a function `(job, folder) -> metrics`, and is declared in `config/stages`.

This module imports no torch: a stage's own is imported only when there is work to do.
"""

import contextlib
import functools
import json
import os
import pkgutil
import time
from pathlib import Path

from kfp_rlhf.trainer.config import STAGES, ArtifactType, StageSettings
from kfp_rlhf.trainer.config.extras import require_extras
from kfp_rlhf.trainer.data import clock
from kfp_rlhf.trainer.log import is_leader
from kfp_rlhf.trainer.runtime.gpus import GPUS_VARIABLE, require_gpus
from kfp_rlhf.trainer.runtime.handoff import Work
from kfp_rlhf.trainer.runtime.heartbeat import heartbeat
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.runtime.out_of_memory import explaining_out_of_memory
from kfp_rlhf.trainer.store import scratch_folder


def execute(job: Job[StageSettings], gpus: int = 0) -> None:
    """Do a job's work, alone or as one of torchrun's processes, of which the first publishes."""
    tune_host_memory()
    require_gpus(gpus)
    require_extras(job.settings)
    if job.settings.ray_groups() and not is_leader():
        # The leader drives Ray. The first process of each other pod runs a Ray node, and the rest are idle.
        if os.environ["LOCAL_RANK"] == "0" and not job.settings.uses_outside_ray_cluster():
            from kfp_rlhf.trainer.rl.on_ray.cluster import join_ray_cluster

            join_ray_cluster(job.settings)
        return
    with heartbeat(), job.output.claimed() if is_leader() else contextlib.nullcontext(), explaining_out_of_memory():
        started, folder = time.monotonic(), scratch_folder()
        with clock.stopped_at(job.output.begun_at):
            metrics = pkgutil.resolve_name(job.settings.function)(job, folder)
        if is_leader():
            if job.settings.makes in (ArtifactType.POLICY, ArtifactType.REWARD):
                _keep_trained_prompts(job, folder)
            metrics["seconds"] = time.monotonic() - started
            job.output.publish(folder, metrics)


def _keep_trained_prompts(job: Job[StageSettings], folder: Path) -> None:
    """So that no evaluation takes them for evidence, even when the data and the ancestors are gone."""
    from kfp_rlhf.trainer.data.trained_prompts import TrainedPrompts

    kinds = job.settings.kinds()
    records = (record for data in job.datasets.values() for kind in kinds for record in data.records(kind, "train"))
    inherited = TrainedPrompts.of_models(model.uri for model in job.models.values())
    inherited.joined(TrainedPrompts.of_records(records)).write(folder)


def work_for_ranks(job: Job[StageSettings], gpus: int) -> Work:
    """Returns what each rank is to call. It prepares raw data first, once for them all."""
    with explaining_out_of_memory():
        return functools.partial(_execute_unless_finished, job.for_other_processes(), gpus)


def planned_work(stage: str, settings_json: str) -> Work:
    """Plans a job from the arguments of a pod's command, and returns its `work_for_ranks`."""
    job = Job.plan(STAGES[stage].parse(json.loads(settings_json), where=stage))
    return work_for_ranks(job, int(os.environ.get(GPUS_VARIABLE, 0)))


def _execute_unless_finished(job: Job[StageSettings], gpus: int) -> None:
    if job.output.finished() is None:
        execute(job, gpus)


def tune_host_memory() -> None:
    """Torch reads these once, so they must be set before it first computes. A user's own values stand."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # On a CPU, page faults otherwise take a third of a step.
    # oneDNN and its wrapper each keep 1,024 bf16 kernels, one for each shape. Packed passes seldom repeat a shape, and
    # the kernels then hold gigabytes.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
