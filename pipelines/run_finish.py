"""A run's last step, however the others ended: work out the outcome, write the report, and tell the webhook."""

from html import escape

from kfp import dsl

from kfp_rlhf.components.step import as_typed, parse_json, show
from kfp_rlhf.components.summary import markdown
from kfp_rlhf.pipelines.notify import notify
from kfp_rlhf.pipelines.report import render_report
from kfp_rlhf.pipelines.wiring import POLICIES
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.report import emit
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.runs import REPORT, Result, Run, StageResult, StepRecord


def finish_step(root: str, run_id: str, name: str, settings: str, summary: dsl.Markdown, report: dsl.HTML) -> str:
    try:
        run = Run.of(as_typed(root), run_id)
        result = outcome_of(run, name, run_id).model_copy(update={"report": f"{run.location.uri}/{REPORT}"})
        page = render_report(result)
        run.location.write(REPORT, page.encode(errors="replace"))
        run.end(locate(as_typed(root)), result)
    except RlhfError as error:  # With the root out of reach, the webhook is the only one who can be told.
        result = Result(name=name, run=run_id, outcome="failed", reasons=[str(error)], exit_code=error.exit_code)
        page = f"<p>{escape(str(error))}</p>"
    notify(result, parse_json(settings, "The settings of notify").get("webhook"))
    show(report, page)
    show(summary, "\n\n".join([f"# {result.outcome}", *map(markdown, filter(None, [*result.reasons, result.model]))]))
    emit({"event": "ended", "result": result.model_dump(mode="json")})
    return result.outcome


def outcome_of(run: Run, name: str, run_id: str) -> Result:
    plan, records = run.plan(), run.records()
    result = Result(name=name, run=run_id, outcome="failed")
    if plan and plan.repeats:
        reused = {step: StageResult(uri=stage.uri, reused=True) for step, stage in plan.repeats.stages.items()}
        reasons = [f"The data, the recipe and the stages are those of run {plan.repeats.run}."]
        same = {"model": plan.repeats.model, "key": plan.key}
        return result.model_copy(update={"outcome": "unchanged", "stages": reused, "reasons": reasons, **same})

    for step in ["start", *(plan.steps if plan else ())]:
        record = records.get(step, StepRecord())
        if not record.done:
            result.reasons = [record.error or f"The step {step} was stopped or lost before it could say why."]
            result.exit_code, result.failed_step = record.exit_code or RlhfError.exit_code, step
            return result
        if step == "promote" and record.uri:
            result.model, result.version = Artifact.open(record.uri).model_folder("model"), record.version
        elif record.uri:
            result.stages[step] = StageResult(uri=record.uri, reused=record.reused)
            if step in POLICIES or (step == "reward" and result.model is None):
                result.model = f"{record.uri}/model"
        if record.reasons:
            break
    result.outcome = "rejected" if record.reasons else "promoted" if result.version else "finished"
    result.reasons, result.key = record.reasons, plan.key if plan and record.settled else None
    return result
