"""Runs a recipe's compiled pipeline on this machine, through `kfp.local`."""

import collections
import contextlib
import io
import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kfp import components, local

from kfp_rlhf.pipelines.kfp_pipeline import compile_pipeline
from kfp_rlhf.pipelines.preflight import preflight
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer import report
from kfp_rlhf.trainer.errors import RlhfError, error_for
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.scratch import scratch_folder


class StageResult(NamedTuple):
    uri: str
    reused: bool


@dataclass
class Run:
    stages: dict[str, StageResult] = field(default_factory=dict)  # Those that finished.
    failure: RlhfError | None = None


def run_locally(recipe: Recipe, root: str) -> Run:
    root = locate(root).uri
    preflight(recipe, root)
    scratch = scratch_folder()
    compile_pipeline(recipe, scratch / "pipeline.yaml", root)
    pipeline = components.load_component_from_file(str(scratch / "pipeline.yaml"))
    local.init(local.SubprocessRunner(use_venv=False), str(scratch / "kfp"), workspace_root=str(scratch / "workspace"))

    reader = _StepOutput()
    try:
        # KFP warns that the components' image is not a plain Python one, which no subprocess uses.
        with _relaying(), contextlib.redirect_stdout(reader), warnings.catch_warnings(action="ignore"):
            pipeline()
    except RuntimeError:
        waiting = [stage for stage in recipe.steps if stage not in reader.run.stages]
        reader.run.failure = reader.run.failure or RlhfError(
            "\n".join([f"The run died before {waiting[0]} finished. The same command resumes it.", *reader.tail])
        )
    finally:
        reader.close()
    reader.run.stages = {stage: reader.run.stages[stage] for stage in recipe.steps if stage in reader.run.stages}
    return reader.run


class _StepOutput(io.TextIOBase):
    """Takes all that KFP prints. It shows the steps' own events, and keeps the end of the rest in case one dies."""

    def __init__(self) -> None:
        self.run = Run()
        self.tail: collections.deque[str] = collections.deque(maxlen=40)
        self._unfinished = ""
        self._bars: set[str] = set()

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(str.strip, lines):
            if line.lstrip().startswith(report.RELAY_PREFIX):
                self._take(json.loads(line.lstrip().removeprefix(report.RELAY_PREFIX)))
            else:
                self.tail.append(line)
        return len(text)

    def close(self) -> None:
        while self._bars:
            report.show({"event": "close", "label": self._bars.pop()})

    def _take(self, event: report.Event) -> None:
        if event["event"] == "finished":
            self.run.stages[event["stage"]] = StageResult(event["uri"], event["reused"])
            self.tail.clear()
        elif event["event"] == "failed":
            self.run.failure = error_for(event["exit_code"], event["message"])
        else:
            if event["event"] == "progress":
                self._bars.add(event["label"])
            report.show(event)


@contextlib.contextmanager
def _relaying() -> Iterator[None]:
    os.environ[report.RELAY_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[report.RELAY_VARIABLE]
