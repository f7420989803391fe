"""The curves of a stage while it runs: `steps.jsonl`, and TensorBoard's events if they are asked for."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import STEPS, Output, to_json_lines


class LiveLog:
    """Writes into the stage's folder. Beside training, it copies that to the output: a bucket cannot append."""

    def __init__(self, folder: Path, output: Output, tensorboard: bool) -> None:
        self.folder, self.output = folder, output
        self.written = 0
        self.next_copy = 0.0
        self._copier = ThreadPoolExecutor(1)
        self._copying: Future[None] | None = None
        self.events = None
        if tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise InputError("The setting tensorboard needs that package: pip install tensorboard") from None
            self.events = SummaryWriter(folder / "tensorboard", purge_step=0)  # Hides a dead run's events.

    def update(self, steps: list[Metrics], last: bool) -> None:
        """The last step reaches the output only with the artifact."""
        new, self.written = steps[self.written :], len(steps)
        with (self.folder / STEPS).open("ab") as file:
            file.write(to_json_lines(new))
        if self.events:
            for step in new:
                for name, value in step.items():
                    if name != "step" and isinstance(value, int | float):
                        self.events.add_scalar(name, value, step["step"])
            self.events.flush()

        if last or (self._copying and not self._copying.done()):
            return
        if self._copying:
            self._copying.result()  # It raises what the copy did.
        if time.monotonic() >= self.next_copy:
            paths = (self.folder / STEPS, *self.folder.glob("tensorboard/*"))
            files = {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}
            self._copying = self._copier.submit(self._copy, files)

    def close(self) -> None:
        if self.events:
            self.events.close()
        self._copier.shutdown()
        if self._copying:
            self._copying.result()  # It raises what the copy did.

    def _copy(self, files: dict[str, bytes]) -> None:
        started = time.monotonic()
        for name, content in files.items():
            self.output.show(name, content)
        self.next_copy = started + min(20 * (time.monotonic() - started), 60)  # For about 5% of the time.
