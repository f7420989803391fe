"""A run's last step, however the others ended: work out the outcome, write the report, and tell the webhook."""

from kfp_rlhf.components.definitions import PROMOTE
from kfp_rlhf.pipelines.report import render_report
from kfp_rlhf.pipelines.run.notify import notify
from kfp_rlhf.pipelines.run.start import START
from kfp_rlhf.trainer.config import ArtifactType
from kfp_rlhf.trainer.errors import RlhfError, first_line
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store import Artifact, Location, Registry, Result, Run, StepRecord, locate
from kfp_rlhf.trainer.store.runs import REPORT, StageResult


def finish(name: str, root: str, run_id: str, webhook: str | None) -> tuple[Result, str, bool]:
    """Gives the result, the report's HTML if there is one, and whether the root has the result."""
    result, page, stored = Result(name=name, run=run_id, outcome="failed"), "", False
    try:
        location, run = locate(root), Run.of(root, run_id)
        result = _outcome(location, run, result)
        page = _write_report(run, result)
        run.end(location, result)
        stored = True
    except RlhfError as error:  # With the root out of reach, only the webhook can be told.
        result.reasons.append(str(error))
        if result.outcome != "promoted":
            result.outcome, result.exit_code = "failed", error.exit_code
    notify(result, webhook, finish_failed=not stored)
    return result, page, stored


def _write_report(run: Run, result: Result) -> str:
    """A report that cannot be made does not change what the run did."""
    try:
        page = render_report(result)
        run.location.write(REPORT, page.encode(errors="replace"))
    except Exception as error:
        log.info(f"The run has no report: {type(error).__name__}: {first_line(error)}.")
        return ""
    result.report = f"{run.location.uri}/{REPORT}"
    return page


def _outcome(root: Location, run: Run, result: Result) -> Result:
    plan, records = run.plan(), run.records()
    if plan and plan.repeats:
        reused = {step: StageResult(uri=stage.uri, reused=True) for step, stage in plan.repeats.stages.items()}
        reasons = [f"Every step would give what it gave in run {plan.repeats.run}."]
        same = {"model": plan.repeats.model, "settled": True}
        return result.model_copy(update={"outcome": "unchanged", "stages": reused, "reasons": reasons, **same})
    # The registry has the last word, since the step may have been lost just after it promoted.
    if entry := Registry(root).promotion_by(run.location.uri):
        records[PROMOTE] = StepRecord(done=True, uri=entry.evaluation, version=entry.version)

    for step in [START, *(plan.steps if plan else ())]:
        record = records.get(step, StepRecord())
        if not record.done:
            silent = f"The step {step} was stopped or lost, perhaps for lack of memory. The next run resumes it."
            result.reasons = [record.error or silent]
            result.exit_code, result.failed_step = record.exit_code or RlhfError.exit_code, step
            return result
        if step == PROMOTE and record.uri:
            result.model = entry.model if entry else Artifact.open(record.uri).model_folder("model")
            result.version = record.version
        elif record.uri:
            result.stages[step] = StageResult(uri=record.uri, reused=record.reused)
            made = (artifact := Artifact.at(record.uri)) and artifact.type
            if made is ArtifactType.POLICY or (made is ArtifactType.REWARD and result.model is None):
                result.model = f"{record.uri}/model"
        if record.reasons:
            break
    result.outcome = "rejected" if record.reasons else "promoted" if result.version else "finished"
    result.reasons, result.settled = record.reasons, record.settled
    return result
