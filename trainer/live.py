"""The curves of a stage while it runs: `steps.jsonl`, and TensorBoard's events if they are asked for."""

import time
from pathlib import Path

from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import STEPS
from kfp_rlhf.trainer.store.jsonfiles import to_json_lines
from kfp_rlhf.trainer.store.output import Output


class LiveLog:
    """Writes into the stage's folder, and copies to its output for at most 5% of the time: a bucket cannot append."""

    def __init__(self, folder: Path, output: Output, tensorboard: bool) -> None:
        self.folder, self.output = folder, output
        self.written = 0
        self.next_copy = 0.0
        self.events = None
        if tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise InputError("The setting tensorboard needs that package: pip install tensorboard") from None
            self.events = SummaryWriter(folder / "tensorboard")

    def update(self, steps: list[Metrics]) -> None:
        new, self.written = steps[self.written :], len(steps)
        with (self.folder / STEPS).open("ab") as file:
            file.write(to_json_lines(new))
        if self.events:
            for step in new:
                for name, value in step.items():
                    if name != "step" and isinstance(value, int | float):
                        self.events.add_scalar(name, value, step["step"])
            self.events.flush()

        started = time.monotonic()
        if started >= self.next_copy:
            for path in (self.folder / STEPS, *self.folder.glob("tensorboard/*")):
                self.output.show(path.relative_to(self.folder).as_posix(), path.read_bytes())
            self.next_copy = started + 20 * (time.monotonic() - started)

    def close(self) -> None:
        if self.events:
            self.events.close()
