"""Runs a recipe's compiled pipeline on this machine, through `kfp.local`."""

import collections
import contextlib
import io
import json
import os
import signal
import warnings
from collections.abc import Iterator

from filelock import FileLock, Timeout
from kfp import components, local

from kfp_rlhf.pipelines.kfp_pipeline import compile_pipeline
from kfp_rlhf.pipelines.local_secrets import secrets_in_environment
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer import console
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.extras import require_extras
from kfp_rlhf.trainer.masking import masked
from kfp_rlhf.trainer.signals import on_sigterm
from kfp_rlhf.trainer.store.location import locate, scheme
from kfp_rlhf.trainer.store.manifest import digest
from kfp_rlhf.trainer.store.runs import Result
from kfp_rlhf.trainer.store.scratch import cache_folder, scratch_folder


def run_locally(recipe: Recipe, root: str) -> Result:
    """The steps run here, each in a process of its own. The recipe's launcher says where their stages do."""
    with secrets_in_environment(recipe) as without_secrets:
        return _run(without_secrets, root)


def _run(recipe: Recipe, root: str) -> Result:
    root, scratch = locate(root).uri, scratch_folder()
    for request in recipe.requests(root).values():
        if request.launch.launcher == "local":
            require_extras(request.settings)
    compile_pipeline(recipe, scratch / "pipeline.yaml", root, in_pods=False)
    pipeline = components.load_component_from_file(str(scratch / "pipeline.yaml"))
    local.init(local.SubprocessRunner(use_venv=False), str(scratch / "kfp"), workspace_root=str(scratch / "workspace"))

    output = _StepOutput()
    # KFP warns that the components' image is not a plain Python one, though a subprocess uses none. It raises a
    # RuntimeError for a failed step, of which the last step has more to say.
    with _alone(root), _relaying(), contextlib.closing(output), contextlib.redirect_stdout(output):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError), on_sigterm(output.stop):
            pipeline()
        if output.result is None or (output.result.outcome == "failed" and not output.explained):
            console.show({"event": "say", "text": masked("\n".join(output.crash or output.tail))})
    if output.result is None:
        raise RlhfError("The run's last step died, so it has no outcome. The same command resumes it.")
    return output.result


class _StepOutput(io.TextIOBase):
    """Takes all that KFP prints. It shows the steps' own events, and keeps the end of the rest in case one crashes."""

    def __init__(self) -> None:
        self.result: Result | None = None
        self.explained = False
        self.tail: collections.deque[str] = collections.deque(maxlen=40)
        self.crash: list[str] = []
        self._unfinished = ""
        self._bars: set[str] = set()
        self._stage: int | None = None  # The process of the step that is running a stage.
        self._stopping = False

    def stop(self, *_: object) -> None:
        """Pass SIGTERM on to the running stage, or else the next. The run then ends as it does after a failure."""
        self._stopping = True
        if self._stage:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._stage, signal.SIGTERM)

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(str.strip, lines):
            if line.lstrip().startswith(console.RELAY_PREFIX):
                self._take(json.loads(line.lstrip().removeprefix(console.RELAY_PREFIX)))
            elif " - ERROR - " in line:
                self.crash = self.crash or list(self.tail)
            else:
                self.tail.append(line)
        return len(text)

    def close(self) -> None:
        while self._bars:
            console.show({"event": "close", "label": self._bars.pop()})

    def _take(self, event: console.Event) -> None:
        if event["event"] == "ended":
            self.result = Result.model_validate(event["result"])
        elif event["event"] == "failed":
            self.explained = True
        elif event["event"] == "stage":
            self._stage = event["pid"]
            if self._stopping:
                self.stop()
        elif event["event"] == "close":
            console.show(event)
        else:
            self.tail.clear()  # The step was alive until now.
            if event["event"] == "progress":
                self._bars.add(event["label"])
            console.show(event)


@contextlib.contextmanager
def _alone(root: str) -> Iterator[None]:
    """Under the system's cron, a slow run must not meet the next."""
    try:
        lock = FileLock(
            cache_folder() / "locks" / digest(root if scheme(root) else os.path.realpath(root)), timeout=0
        ).acquire()
    except Timeout:
        raise RlhfError(f"Another `rlhf run` on this machine is still working under {root}.") from None
    with lock:
        yield


@contextlib.contextmanager
def _relaying() -> Iterator[None]:
    os.environ[console.RELAY_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[console.RELAY_VARIABLE]
