"""What a component does once its container runs."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kfp import dsl

from kfp_rlhf.components import kfp_variables, promotion
from kfp_rlhf.components.launch import Request, launch
from kfp_rlhf.components.summary import markdown, stage_summary
from kfp_rlhf.trainer.config import STAGES, RewardGateSettings
from kfp_rlhf.trainer.console import emit, say
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.gates import require_heldout, reward_figures, reward_gate
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.runs import Run, StepRecord

# A condition compares text, which KFP, its local runner and Argo all do alike.
YES, NO = "yes", "no"


def run_step(
    stage: str,
    root: str,
    settings: str,
    record: tuple[str, str],
    metrics: dsl.Metrics,
    summary: dsl.Markdown,
    **inputs: Any,
) -> str:
    with recorded(*record) as note, _announced():
        plan = note.run.plan() if note.run else None
        given = {name: as_typed(value) for name, value in {**inputs, "output": root}.items() if value}
        if plan:  # Every step of a run reads the same commit of what is on the hub.
            named = given.keys() & STAGES[stage].artifact_inputs()
            given |= {name: plan.pins.get(given[name], given[name]) for name in named}
        request = Request.parse(stage, parse_json(settings, f"The settings of {stage}") | given, where=stage)
        if request.launch.launcher == "local" and find_spec("torch") is None:
            raise InputError(
                f"{stage}: this image has no trainer. In the settings, give `launcher` (such as auto) and "
                "`image`, or run this step on the trainer's image."
            )
        job = Job.plan(request.settings, under_root=True)
        note(uri=job.output.location.uri)  # From here on, `rlhf gc` leaves it alone.
        artifact, reused = launch(Request(job.settings, request.launch))
        note(reused=reused, done=True)
        for name, value in artifact.metrics.items():
            if isinstance(value, int | float):
                metrics.log_metric(name, float(value))
        show(summary, stage_summary(artifact, reused))
        if stage == "prepare" and plan:
            require_heldout(artifact.metrics, plan.min_heldout)
        return artifact.uri


def gate_step(reward_model: str, settings: str, record: tuple[str, str], summary: dsl.Markdown) -> str:
    with recorded(*record) as note:
        limits = RewardGateSettings.parse(parse_json(settings, "The settings of reward_gate"), "reward_gate")
        reasons = reward_gate(reward_figures(as_typed(reward_model)), limits)
        note(reasons=reasons, done=True)
        verdict = "The reward model is refused." if reasons else "The reward model passes its gate."
        say(" ".join([verdict, *reasons]))
        show(summary, "\n\n".join(map(markdown, [verdict, *reasons])))
        return NO if reasons else YES


def promote_step(root: str, evaluations: list[str], record: tuple[str, str], summary: dsl.Markdown) -> str:
    with recorded(*record) as note:
        candidates = [Artifact.open(as_typed(uri)) for uri in evaluations if uri]
        decision = promotion.promote(locate(as_typed(root)), candidates, run=note.folder or None)
        version = decision.entry.version if decision.entry else None
        note(
            uri=decision.evaluation.uri, reasons=decision.reasons, version=version, settled=decision.settled, done=True
        )
        say(str(decision))
        show(summary, markdown(str(decision)))
        return YES if decision.entry else NO


class Note:
    """A step's record in its run's folder. A component on its own has none."""

    def __init__(self, folder: str, step: str) -> None:
        self.folder, self.step = folder, step
        self.run = Run(locate(folder)) if folder else None
        self.record = StepRecord()

    def __call__(self, **fields: Any) -> None:
        self.record = self.record.model_copy(update=fields)
        if self.run:
            self.run.record(self.step, self.record)


@contextlib.contextmanager
def recorded(run: str = "", step: str = "") -> Iterator[Note]:
    """A failure goes into the record too, for the run's last step to tell."""
    kfp_variables.reveal()
    note = Note(as_typed(run), step)
    try:
        yield note
    except Exception as error:
        known = error if isinstance(error, RlhfError) else RlhfError(f"{type(error).__name__}: {first_line(error)}")
        with contextlib.suppress(RlhfError):  # The store may be what failed.
            note(error=str(known), exit_code=known.exit_code, done=False)
        if known is not error:
            raise
        emit({"event": "failed", "exit_code": known.exit_code, "message": str(known)})
        sys.exit(known.exit_code)


@contextlib.contextmanager
def _announced() -> Iterator[None]:
    """Tells `rlhf run` where to pass SIGTERM on to."""
    emit({"event": "stage", "pid": os.getpid()})
    try:
        yield
    finally:
        emit({"event": "stage", "pid": None})


def show(artifact: dsl.Artifact, text: str) -> None:
    Path(artifact.path).write_text(text, encoding="utf-8", errors="replace")


def parse_json(text: str, what: str) -> dict[str, Any]:
    try:
        values = json.loads(as_typed(text) or "{}")
    except ValueError as error:
        raise InputError(f"{what} are not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{what} must be a JSON object.")
    return values


def as_typed(value: Any) -> Any:
    """KFP's local runner replaces `python3` with the interpreter's path, in parameters too. This undoes it."""
    if isinstance(value, list):
        return [as_typed(item) for item in value]
    return value.replace(sys.executable, "python3") if isinstance(value, str) else value
