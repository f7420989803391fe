"""Real trainer processes with faults planted in them: `python -m tests.forks FAULTS STAGE SETTINGS`.

`fork_server` makes their start quick.
"""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from kfp_rlhf.trainer import __main__ as trainer
from kfp_rlhf.trainer import loop
from kfp_rlhf.trainer.runtime.checkpoints import Checkpoints
from kfp_rlhf.trainer.runtime.rendezvous import host_store


class Trainer:
    """What torchrun starts. Each of `faults` is a function of this module and its arguments, called in the process."""

    def __init__(self, settings, *faults, **environment):
        self._log = Path(tempfile.mkdtemp(dir=os.environ["RLHF_CACHE"]), "log")
        planted = json.dumps([(fault.__name__, *values) for fault, *values in faults])
        command = [
            sys.executable,
            "-m",
            __name__,
            planted,
            settings.stage,
            settings.model_dump_json(exclude_unset=True),
        ]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | environment, cwd=Path(__file__).parents[1], stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    def send(self, number):
        os.kill(self.process.pid, number)

    def wait(self, seconds=120):
        """The exit code, or None if the process had to be killed."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            return None


@contextlib.contextmanager
def nodes(settings, faults, **environment):
    """A rank for each list of faults, with no torchrun between them to notice a death. The store is ours."""
    store = host_store("127.0.0.1")
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environment |= {"LOCAL_RANK": "0", "WORLD_SIZE": str(len(faults))}
    ranks = [Trainer(settings, *each, RANK=str(rank), **environment) for rank, each in enumerate(faults)]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.wait(0)


def signal_in_step(number, signal_number):
    real = loop.learning_rate

    def rate(settings, step, total):
        if step == number:
            os.kill(os.getpid(), signal_number)
        return real(settings, step, total)

    loop.learning_rate = rate


def killed_before(action, pattern):
    """SIGKILL, just before a file whose path matches is put in place (`write`) or removed (`delete`)."""

    def watch(event, arguments):
        path = {("os.rename", "write"): 1, ("os.remove", "delete"): 0}.get((event, action))
        if path is not None and re.search(pattern, str(arguments[path])):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def no_save_put_off():
    """Steps take milliseconds here, so without this it is chance which checkpoints a bucket gets."""
    Checkpoints.uploading = False


def file_size_limit(size):
    """The kernel then refuses a write as it does on a full disk, but for the error's number."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def memory_limit(more):
    size = psutil.Process().memory_info().data + more
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))


if __name__ == "__main__":
    for name, *values in json.loads(sys.argv[1]):
        globals()[name](*values)
    trainer.main(*sys.argv[2:])
