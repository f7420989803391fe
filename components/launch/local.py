"""Runs a stage on this machine: in this process, in a new one, or in several under torchrun."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading

from kfp_rlhf.components.launch.settings import LaunchSettings, Request
from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError, Stopped
from kfp_rlhf.trainer.redact import redact, redact_uri
from kfp_rlhf.trainer.runtime.failure import FAILURE_FILE_VARIABLE, read_failure
from kfp_rlhf.trainer.runtime.handoff import Work, hand_over
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.runtime.signals import PARENT_VARIABLE, on_sigterm
from kfp_rlhf.trainer.stages import execute, work_for_ranks
from kfp_rlhf.trainer.store import scratch_folder

_STDERR = 2


def require_usable(request: Request) -> None:
    if request.launch.nodes > 1:
        raise InputError(
            f"nodes is {request.launch.nodes}, but the local launcher has one machine. "
            "Set nproc for more processes here, or launcher to auto for a job on a cluster."
        )


def describe(request: Request) -> str:
    require_usable(request)
    given = request.settings.model_dump(mode="json", exclude_unset=True)
    values = {name: _redacted(value) for name, value in given.items()}
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    return shlex.join(_command(request.settings.stage, text, request.launch))


def run(job: Job[StageSettings], launch: LaunchSettings, isolated: bool = False) -> None:
    require_usable(Request(job.settings, launch))
    if launch.nproc == 1 and not isolated:
        execute(job, launch.gpus)
        return
    work = work_for_ranks(job, launch.gpus)
    with job.output.claimed():
        run_in_processes(job.settings.stage, work, launch)


def run_in_processes(name: str, work: Work, launch: LaunchSettings) -> None:
    """Calls `work` in each of `nproc` new processes. What they print goes to standard error."""
    failure_file = scratch_folder() / "failure"
    failure_file.touch()
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // launch.nproc))} if launch.nproc > 1 else {}
    environment = threads | dict(os.environ)
    environment |= {FAILURE_FILE_VARIABLE: str(failure_file), PARENT_VARIABLE: str(os.getpid())}
    command = _command(name, hand_over(work), launch)
    # In a session of its own, torchrun gets each signal once, from us. A repeat would cut its workers' time short.
    if code := _wait(subprocess.Popen(command, env=environment, stdout=_STDERR, start_new_session=launch.nproc > 1)):
        raise read_failure(failure_file.read_text()) or _unexplained(name, code)


def _redacted(value: object) -> object:
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(redact_uri(value)) if isinstance(value, str) else value


def _unexplained(stage: str, code: int) -> RlhfError:
    if code in (Stopped.exit_code, -signal.SIGTERM):
        return Stopped(
            f"{stage} got SIGTERM, and saved nothing: it was not in its steps, or grace_period was too short. "
            "The same command resumes."
        )
    if code > 0:
        return RlhfError(f"A process of {stage} exited with {code}. The same command resumes.")
    return RlhfError(f"A process of {stage} was killed, perhaps for lack of memory. The same command resumes.")


def _command(stage: str, settings: str, launch: LaunchSettings) -> list[str]:
    if launch.nproc == 1:
        return [sys.executable, "-m", "kfp_rlhf.trainer", stage, settings]
    torchrun = [sys.executable, "-m", "kfp_rlhf.trainer.torchrun", f"--nproc-per-node={launch.nproc}"]
    return [*torchrun, f"--shutdown-timeout={launch.grace_period}", stage, settings]


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Passes SIGTERM on, which lets the workers save. Ctrl-C ends them at once."""
    terminated = threading.Event()

    def terminate(*_: object) -> None:
        terminated.set()
        process.terminate()

    try:
        with on_sigterm(terminate):
            code = process.wait()
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()
    if terminated.is_set() and code == 0:  # The work ended first, so the signal is for our caller.
        signal.raise_signal(signal.SIGTERM)
    return code
