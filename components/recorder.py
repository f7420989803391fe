"""Keeps a step's record in its run's folder, for the run's last step to read."""

import contextlib
from typing import Any, Self

from kfp_rlhf.trainer.errors import RlhfError, first_line
from kfp_rlhf.trainer.store import Run
from kfp_rlhf.trainer.store.runs import StepRecord


class Recorder:
    """As a context, it also records the error that ends the step. A component in a user's own pipeline has no run."""

    def __init__(self, run: Run | None = None, step: str = "") -> None:
        self.run, self.step = run, step
        self._record = StepRecord()

    def __call__(self, **fields: Any) -> None:
        self._record = self._record.model_copy(update=fields)
        if self.run:
            self.run.record(self.step, self._record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            known = error if isinstance(error, RlhfError) else RlhfError(f"{type(error).__name__}: {first_line(error)}")
            with contextlib.suppress(RlhfError):  # The store may be what failed.
                self(error=str(known), exit_code=known.exit_code, done=False)
