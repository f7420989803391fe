"""What a step does, in a container and in `rlhf run` alike: run a stage, gate a reward model, or promote."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from kfp_rlhf.components.definitions import PROMOTE, REWARD_GATE, evaluation_inputs
from kfp_rlhf.components.launch import Request, launch
from kfp_rlhf.components.recorder import Recorder
from kfp_rlhf.components.release import promotion
from kfp_rlhf.components.summary import markdown, numbers_in, stage_summary
from kfp_rlhf.trainer.config import STAGES, RewardGateSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.evaluation.gates import require_heldout, reward_gate, reward_metrics
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store import Artifact, Plan, locate

YES, NO = "yes", "no"  # A condition compares text, which KFP and Argo do alike.

Values = Mapping[str, Any]


class StepOutput(NamedTuple):
    value: str  # The address of a stage's artifact, or else YES or NO.
    summary: str  # As Markdown.
    metrics: Mapping[str, float] = {}


def run_step(
    component: str, root: str, settings: Values, inputs: Values, record: Recorder, isolated: bool = False
) -> StepOutput:
    """An input that is empty counts as not given. `isolated` is as for `launch`."""
    inputs = {name: value for name, value in inputs.items() if value}
    if component == REWARD_GATE:
        return _gate(inputs.get("reward_model", ""), settings, record)
    if component == PROMOTE:
        names = evaluation_inputs(len(inputs) + 1)  # In the recipe's order, which Argo's files do not keep.
        return _promote(root, [Artifact.open(inputs[name]) for name in names if name in inputs], record)
    return _stage(component, root, settings, inputs, record, isolated)


def _stage(stage: str, root: str, settings: Values, inputs: Values, record: Recorder, isolated: bool) -> StepOutput:
    plan = (record.run and record.run.plan()) or Plan(steps=[])
    # Every step of a run reads the same commit of what is on the hub.
    pinned = {name: plan.pins.get(inputs[name], inputs[name]) for name in inputs.keys() & STAGES[stage].inputs()}
    request = Request.parse(stage, {**settings, **inputs, **pinned, "output": root}, where=record.step or stage)
    if request.launch.launcher == "local" and find_spec("torch") is None:
        raise InputError(
            f"{stage}: this image has no trainer. In the settings, give `launcher` (such as auto) and "
            "`image`, or run this step on the trainer's image."
        )
    job = Job.plan(request.settings, under_root=True)
    record(uri=job.output.location.uri)  # From here on, `rlhf gc` leaves it alone.
    artifact, reused = launch(job, request.launch, isolated)
    record(reused=reused, done=True)
    require_heldout(artifact.metrics, [need for need in plan.heldout_needs if need.step == record.step])
    return StepOutput(artifact.uri, stage_summary(artifact, reused), numbers_in(artifact.metrics))


def _gate(reward_model: str, settings: Values, record: Recorder) -> StepOutput:
    limits = RewardGateSettings.parse(settings, REWARD_GATE)
    reasons = reward_gate(reward_metrics(reward_model), limits)
    record(reasons=reasons, done=True)
    sentences = ["The reward model is refused." if reasons else "The reward model passes its gate.", *reasons]
    log.info(" ".join(sentences))
    return StepOutput(NO if reasons else YES, "\n\n".join(map(markdown, sentences)))


def _promote(root: str, evaluations: list[Artifact], record: Recorder) -> StepOutput:
    decision = promotion.promote(locate(root), evaluations, record.run)
    version = decision.entry.version if decision.entry else None
    record(uri=decision.evaluation.uri, reasons=decision.reasons, version=version, settled=decision.settled, done=True)
    log.info(str(decision))
    return StepOutput(YES if decision.entry else NO, markdown(str(decision)))
