"""Runs a stage on this machine: in this process, or in several under torchrun."""

import os
import shlex
import signal
import subprocess
import sys

from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError, Stopped
from kfp_rlhf.trainer.failure import FAILURE_FILE_VARIABLE, read_failure
from kfp_rlhf.trainer.gpus import GPUS_VARIABLE
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.masking import masked
from kfp_rlhf.trainer.signals import PARENT_VARIABLE, on_sigterm
from kfp_rlhf.trainer.stages import execute
from kfp_rlhf.trainer.store.scratch import scratch_folder


def describe(settings: StageSettings, launch: LaunchSettings) -> str:
    _require_one_node(launch)
    return shlex.join(map(masked, _command(settings.stage, settings.model_dump_json(exclude_unset=True), launch)))


def run(job: Job[StageSettings], launch: LaunchSettings) -> None:
    _require_one_node(launch)
    if launch.nproc == 1:
        execute(job, launch.gpus)
        return
    with job.output.claimed():
        run_apart(job.settings.stage, job.settings.model_dump_json(exclude_unset=True), launch)


def run_apart(stage: str, settings: str, launch: LaunchSettings) -> None:
    """In `nproc` new processes, which get the settings as JSON."""
    failure_file = scratch_folder() / "failure"
    failure_file.touch()
    threads = max(1, (os.cpu_count() or 1) // launch.nproc)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    environment |= {FAILURE_FILE_VARIABLE: str(failure_file), PARENT_VARIABLE: str(os.getpid())}
    environment[GPUS_VARIABLE] = str(launch.gpus)
    # In a session of its own, torchrun gets each signal once, from us. A third would cut its workers' time short.
    if code := _wait(subprocess.Popen(_command(stage, settings, launch), env=environment, start_new_session=True)):
        raise read_failure(failure_file.read_text()) or _unexplained(stage, code)


def _unexplained(stage: str, code: int) -> RlhfError:
    if code == Stopped.exit_code:
        return Stopped(
            f"{stage} got SIGTERM, and saved nothing: it was not in its steps, or grace_period was too short. "
            "The same command resumes."
        )
    return RlhfError(f"A process of {stage} was killed, perhaps for lack of memory. The same command resumes.")


def _require_one_node(launch: LaunchSettings) -> None:
    if launch.nodes > 1:
        raise InputError(
            f"nodes is {launch.nodes}, but the local launcher has one machine. "
            "Set nproc for more processes here, or launcher to auto for a job on a cluster."
        )


def _command(stage: str, settings: str, launch: LaunchSettings) -> list[str]:
    if launch.nproc == 1:
        return [sys.executable, "-m", "kfp_rlhf.trainer", stage, settings]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "kfp_rlhf.trainer.torchrun", f"--nproc-per-node={launch.nproc}", *rendezvous]
    return [*torchrun, f"--shutdown-timeout={launch.grace_period}", stage, settings]


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """SIGTERM is passed on, and lets the workers save. Ctrl-C ends them at once."""
    try:
        with on_sigterm(lambda *_: process.terminate()):
            return process.wait()
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()
