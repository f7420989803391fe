"""Runs a stage on this machine: in this process, or in several under torchrun."""

import json
import os
import shlex
import signal
import subprocess
import sys

from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.trainer.__main__ import FROM_VARIABLE, SETTINGS_VARIABLE
from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError, Stopped
from kfp_rlhf.trainer.failure import FAILURE_FILE_VARIABLE, read_failure
from kfp_rlhf.trainer.gpus import GPUS_VARIABLE
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.masking import masked, public
from kfp_rlhf.trainer.signals import PARENT_VARIABLE, on_sigterm
from kfp_rlhf.trainer.stages import execute
from kfp_rlhf.trainer.store.scratch import scratch_folder


def require_usable(settings: StageSettings, launch: LaunchSettings) -> None:
    _require_one_node(launch)


def describe(settings: StageSettings, launch: LaunchSettings) -> str:
    _require_one_node(launch)
    values = {name: _public(value) for name, value in settings.model_dump(mode="json", exclude_unset=True).items()}
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    return shlex.join(_command(settings.stage, text, launch))


def run(job: Job[StageSettings], launch: LaunchSettings) -> None:
    _require_one_node(launch)
    if launch.nproc == 1:
        execute(job, launch.gpus)
        return
    with job.output.claimed():
        run_apart(job.settings.stage, job.settings.model_dump_json(exclude_unset=True), launch)


def run_apart(stage: str, settings: str, launch: LaunchSettings) -> None:
    """In `nproc` new processes, which get the settings as JSON in a variable. Any user can list a command line."""
    failure_file = scratch_folder() / "failure"
    failure_file.touch()
    threads = max(1, (os.cpu_count() or 1) // launch.nproc)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    environment |= {FAILURE_FILE_VARIABLE: str(failure_file), PARENT_VARIABLE: str(os.getpid())}
    environment |= {GPUS_VARIABLE: str(launch.gpus), SETTINGS_VARIABLE: settings}
    command = _command(stage, FROM_VARIABLE, launch)
    # In a session of its own, torchrun gets each signal once, from us. A third would cut its workers' time short.
    if code := _wait(subprocess.Popen(command, env=environment, start_new_session=True)):
        raise read_failure(failure_file.read_text()) or _unexplained(stage, code)


def _public(value: object) -> object:
    if isinstance(value, list):
        return list(map(_public, value))
    return masked(public(value)) if isinstance(value, str) else value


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
    torchrun = [sys.executable, "-m", "kfp_rlhf.trainer.torchrun", f"--nproc-per-node={launch.nproc}"]
    return [*torchrun, f"--shutdown-timeout={launch.grace_period}", stage, settings]


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """SIGTERM is passed on, and lets the workers save. Ctrl-C ends them at once."""
    try:
        with on_sigterm(lambda *_: process.terminate()):
            return process.wait()
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()
