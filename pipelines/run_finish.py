"""A run's last step, however the others ended: work out the outcome, write the report, and tell the webhook."""

import os
import sys
from collections.abc import Sequence
from html import escape

from kfp import dsl

from kfp_rlhf.components import kfp_variables
from kfp_rlhf.components.launch.settings import POD_NAME_VARIABLE
from kfp_rlhf.components.step import as_typed, parse_json, show
from kfp_rlhf.components.summary import markdown
from kfp_rlhf.pipelines import lost_steps
from kfp_rlhf.pipelines.notify import notify
from kfp_rlhf.pipelines.report import render_report
from kfp_rlhf.pipelines.wiring import POLICIES
from kfp_rlhf.trainer.console import emit, say
from kfp_rlhf.trainer.errors import RlhfError, first_line
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import Location, locate
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import REPORT, Result, Run, StageResult, StepRecord


def finish_step(
    root: str,
    run_id: str,
    name: str,
    settings: str,
    summary: dsl.Markdown,
    report: dsl.HTML,
    namespaces: Sequence[str] = (),
) -> str:
    """`namespaces` are those, beside the step's own, in which the recipe runs jobs."""
    kfp_variables.reveal()
    if in_a_pod := POD_NAME_VARIABLE in os.environ:
        lost_steps.delete_jobs(namespaces)
    result, page, stored = Result(name=name, run=run_id, outcome="failed"), "", False
    try:
        location, run = locate(as_typed(root)), Run.of(as_typed(root), run_id)
        result = _outcome(location, run, result)
        page = _write_report(run, result)
        run.end(location, result)
        stored = True
    except RlhfError as error:  # With the root out of reach, the webhook is the only one who can be told.
        result.reasons.append(str(error))
        if result.outcome != "promoted":
            result.outcome, result.exit_code = "failed", error.exit_code
    notify(result, parse_json(settings, "The settings of notify").get("webhook"), finish_failed=not stored)

    lines = list(filter(None, [*result.reasons, result.model]))
    show(report, page or "".join(f"<p>{escape(line)}</p>" for line in [result.outcome, *lines]))
    show(summary, "\n\n".join([f"# {result.outcome}", *map(markdown, lines)]))
    emit({"event": "ended", "result": result.model_dump(mode="json")})
    if in_a_pod:
        say(
            " ".join(
                [f"Outcome: {result.outcome}.", *result.reasons, f"Report: {result.report}" if result.report else ""]
            )
        )
    # Without a stored result, every other step may have succeeded. And KFP's Retry repeats only steps that failed.
    if result.outcome == "failed" and (not stored or lost_steps.is_under_kfp()):
        sys.exit(result.exit_code)
    return result.outcome


def _write_report(run: Run, result: Result) -> str:
    """A report that cannot be made does not change what the run did."""
    try:
        page = render_report(result)
        run.location.write(REPORT, page.encode(errors="replace"))
    except Exception as error:
        say(f"The run has no report: {type(error).__name__}: {first_line(error)}.")
        return ""
    result.report = f"{run.location.uri}/{REPORT}"
    return page


def _outcome(root: Location, run: Run, result: Result) -> Result:
    plan, records = run.plan(), run.records()
    if plan and plan.repeats:
        reused = {step: StageResult(uri=stage.uri, reused=True) for step, stage in plan.repeats.stages.items()}
        reasons = [f"The data, the recipe and the stages are those of run {plan.repeats.run}."]
        same = {"model": plan.repeats.model, "key": plan.key}
        return result.model_copy(update={"outcome": "unchanged", "stages": reused, "reasons": reasons, **same})
    # The registry has the last word, since the step may have been lost just after it promoted.
    if entry := Registry(root).promotion_by(run.location.uri):
        records["promote"] = StepRecord(done=True, uri=entry.evaluation, version=entry.version)

    for step in ["start", *(plan.steps if plan else ())]:
        record = records.get(step, StepRecord())
        if not record.done:
            silent = f"The step {step} was stopped or lost, perhaps for lack of memory. The next run resumes it."
            result.reasons = [record.error or silent]
            result.exit_code, result.failed_step = record.exit_code or RlhfError.exit_code, step
            return result
        if step == "promote" and record.uri:
            result.model = entry.model if entry else Artifact.open(record.uri).model_folder("model")
            result.version = record.version
        elif record.uri:
            result.stages[step] = StageResult(uri=record.uri, reused=record.reused)
            if step in POLICIES or (step == "reward" and result.model is None):
                result.model = f"{record.uri}/model"
        if record.reasons:
            break
    result.outcome = "rejected" if record.reasons else "promoted" if result.version else "finished"
    result.reasons, result.key = record.reasons, plan.key if plan and record.settled else None
    return result
