"""One rank of one role: a Ray actor around the same class that the colocated placement uses."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.parallel.state_files import Writer
from kfp_rlhf.trainer.rl.on_ray.assignment import Assignment
from kfp_rlhf.trainer.rl.roles import Reference
from kfp_rlhf.trainer.runtime.console import log_to_console
from kfp_rlhf.trainer.runtime.rendezvous import host_store
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import FileEntry
from kfp_rlhf.trainer.store.scratch import scratch_folder


class Worker:
    """Its calls run one at a time, but for those that are marked to run beside them."""

    def __init__(self, rank: int, size: int) -> None:
        os.dup2(2, 1)  # Ray passes both streams on to the driver's, whose standard output is for results.
        # What torchrun would give it. Ray shows a worker only its own GPU.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        self.rank = rank
        self.roles: dict[str, Any] = {}
        self.restorers: list[Callable[[], None]] = []  # At most one, which holds a share of a checkpoint.

    @ray.method(concurrency_group="beside")
    def live(self) -> None:
        """Never returns, so its answer is the news of this worker's death."""
        threading.Event().wait()

    def host(self) -> dict[str, str]:
        """Open the store in which the group's ranks meet. Returns the environment that leads there."""
        ip = ray.util.get_node_ip_address()
        self.store = host_store(ip)
        return {"MASTER_ADDR": ip, "MASTER_PORT": str(self.store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def load(self, assignment: Assignment, meeting: dict[str, str]) -> None:
        os.environ.update(meeting)
        pretrained, settings = assignment.open(), assignment.settings
        log_to_console()  # Only now, since the driver has logged what opening the model says.
        strategy = strategy_for(settings)
        self.roles[assignment.role] = assignment.build(pretrained, settings, strategy)
        if assignment.role == "actor" and "reference" not in settings.ray_groups():
            self.roles["reference"] = Reference(self.roles["actor"], settings, strategy)

    def call(self, role: str, method: str, *arguments: Any) -> Any:
        """Every rank has the same answer, so only the first sends it."""
        answer = getattr(self.roles[role], method)(*arguments)
        return None if self.rank else answer

    def snapshot(self, role: str) -> None:
        self.restorers.clear()  # One is left if the other learner's share of the last checkpoint tried was damaged.
        self.writer: Writer = self.roles[role].learner.snapshot()

    @ray.method(concurrency_group="beside")
    def write(self, location: Location) -> dict[str, FileEntry]:
        return self.writer(location)

    def read_checkpoint(self, role: str, checkpoint: Artifact, prefix: str) -> None:
        self.restorers.clear()
        self.restorers.append(self.roles[role].learner.read(checkpoint, prefix))

    def restore(self) -> None:
        self.restorers.pop()()

    def export(self) -> dict[str, Path]:
        """The actor's files, which are on the first rank's disk."""
        folder = scratch_folder()
        self.roles["actor"].export(folder)
        return {name: folder / name for name in Folder(folder).names()}

    def read(self, path: Path, start: int, size: int) -> bytes:
        """A part of an exported file. After the last, the file is gone."""
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(size)
        if not content:
            path.unlink()
        return content
