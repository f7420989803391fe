"""Evaluation: a candidate and its rivals answer the same held-out prompts, and the gate reads their replies."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kfp_rlhf.trainer.config import Metrics, templates
from kfp_rlhf.trainer.config.rollout import VLLM_TEMPERATURES
from kfp_rlhf.trainer.config.stages.evaluate import EvaluateSettings
from kfp_rlhf.trainer.data import Conversation
from kfp_rlhf.trainer.data.answers import THOUGHT_TOKENS
from kfp_rlhf.trainer.data.lengths import choose_max_length
from kfp_rlhf.trainer.data.trained_prompts import TrainedPrompts
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.evaluation.forgetting import forgotten_words, lost_words, overlaps
from kfp_rlhf.trainer.evaluation.judging import Judge, ScoringJudge, judge_samples
from kfp_rlhf.trainer.evaluation.promotion_gate import is_withheld, verdict
from kfp_rlhf.trainer.evaluation.prompts import Heldout
from kfp_rlhf.trainer.evaluation.replay import gate_again, still_current
from kfp_rlhf.trainer.evaluation.samples import BASE, BASELINE, CANDIDATE, Sample, answer_of
from kfp_rlhf.trainer.evaluation.side import Side
from kfp_rlhf.trainer.evaluation.suites import Suites
from kfp_rlhf.trainer.generation.engine import EngineFactory, start_engine
from kfp_rlhf.trainer.log import log, quiet
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel import Strategy, strategy_for
from kfp_rlhf.trainer.rewards.judge_prompt import read_rubric
from kfp_rlhf.trainer.rewards.llm_judge import RESUMES, LlmJudge
from kfp_rlhf.trainer.rewards.loading import OpenRewards
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store import SAMPLES, SUITES, Artifact, from_json_lines, to_json_lines
from kfp_rlhf.trainer.store.lineage import descent

_LEAST_LENGTH = 2048
# What a config.json may say that does not change how its model computes.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "_token_id")


def evaluate(job: Job[EvaluateSettings], folder: Path) -> Metrics:
    settings, strategy = job.settings, strategy_for(job.settings)
    if earlier := strategy.world.from_leader(lambda: still_current(job)):
        log.info("The judge gives the scores that it gave before, so its replies and scores stand.")
        return gate_again(earlier, settings, folder)
    heldout = strategy.world.from_leader(lambda: Heldout(job.data, settings))
    trained = TrainedPrompts.of_models(model.uri for model in job.models.values())
    samples: list[Sample] = [sample | {"replies": {}, "against": {}} for sample in heldout.samples(trained)]
    sources, no_base = _rivals(job)
    suites = Suites(job.suites.get("suite", []), settings, strategy)
    if settings.max_length is None:
        length = _max_length([job.models["model"], *sources.values()], settings, samples, suites.prompts)
        settings = settings.model_copy(update={"max_length": length})

    candidate = Side(CANDIDATE, job.models["model"], samples, settings, templates.DEFAULT)
    # A base model meets a candidate that continues text on the same terms.
    fallback = templates.PLAIN if candidate.renderer.plain else templates.DEFAULT
    rivals = [Side(name, source, samples, settings, fallback) for name, source in sources.items()]
    sides = [candidate, *rivals]
    load_judge = _open_judge(job, samples, strategy, candidate.renderer.plain)

    wanted = max(side.wanted_room() for side in sides)
    room = settings.max_new_tokens or min(wanted, *(side.most_room(suites.prompts) for side in sides))
    engine_for = _start_shared_engine(sides, settings.model_copy(update={"max_new_tokens": room}), strategy)
    kl, replying = None, {"seconds": 0.0}  # The part of the time that grows with the prompts, for later estimates.
    for side in sides:
        model = side.load(strategy)
        with _timed(replying):
            side.answer(model, engine_for, room, strategy)
            side.measure_loss(model, heldout.conversations(), strategy)
            if side.name == BASELINE and (kl := side.kl_of(candidate, model, room, strategy)) is None:
                side.metrics["heldout_loss"] = None  # Losses over different tokens cannot be compared either.
        suites.answer_cases(side, model, engine_for, room)
        del model
        suites.answer_tasks(side)
    _compare_with_good_replies(samples, candidate, rivals)
    judge = load_judge()
    with _timed(replying):
        for rival in rivals:
            judge_samples(judge, [sample for sample in samples if sample["judged"]], rival.name)

    (folder / SAMPLES).write_bytes(content := to_json_lines(samples))
    measured: Metrics = {
        "kl": kl,
        "max_new_tokens": room,
        "continues_text": candidate.renderer.plain,
        "replying": replying,
    }
    measured |= {side.name: side.metrics for side in sides} | {"conditions": _conditions(candidate, trained, no_base)}
    if suites.sources:
        measured["suites"], cases = suites.results()
        (folder / SUITES).write_bytes(to_json_lines(cases))
    measured |= {"judge_model": settings.judge_model} if settings.judge_model else {}
    metrics = verdict(from_json_lines(content), measured, settings)
    # A stored refusal would be reused long after the outage.
    if isinstance(judge, LlmJudge) and judge.outage and is_withheld(metrics):
        raise RlhfError(f"{metrics['reasons'][0]} {RESUMES}")
    return metrics


@contextlib.contextmanager
def _timed(total: dict[str, float]) -> Iterator[None]:
    started = time.monotonic()
    yield
    total["seconds"] += time.monotonic() - started


def _open_judge(
    job: Job[EvaluateSettings], samples: Sequence[Sample], strategy: Strategy, plain: bool
) -> Callable[[], Judge]:
    """Checks the judge now, and returns a function that loads it."""
    settings = job.settings
    if settings.endpoint:
        judge = LlmJudge(settings, read_rubric(job.texts.get("judge_rubric")), job.output, strategy.world)
        return lambda: judge
    rewards = OpenRewards(settings, job.models, plain)
    if any(sample["judged"] for sample in samples):
        rewards.expect({frozenset(sample.get("columns", ())) for sample in samples if sample["judged"]})
    return lambda: ScoringJudge(rewards.load(strategy))


def _max_length(
    models: Sequence[ModelSource], settings: EvaluateSettings, samples: Sequence[Sample], cases: Sequence[Conversation]
) -> int:
    """The candidate is the first of the models. Every case of a suite fits, as far as its limit allows."""
    with quiet():
        ours, *theirs = (Pretrained.rendering(model, settings).renderer for model in models)
    added = settings.max_new_tokens or THOUGHT_TOKENS * any(each.markup.may_think for each in (ours, *theirs))
    rows = ({"messages": [*s["prompt"], answer_of(s, "reference").message]} if "reference" in s else s for s in samples)
    for_cases = min(ours.max_length, 2 * max(map(ours.length, cases), default=0) + added)
    return max(_LEAST_LENGTH, for_cases, choose_max_length(ours, rows, added, _LEAST_LENGTH))


def _rivals(job: Job[EvaluateSettings]) -> tuple[dict[str, ModelSource], str | None]:
    """The baseline, and the base model if that is another. Also why there is no base model, if there is none."""
    rivals, base = {BASELINE: job.models["baseline"]}, job.models.get("base")
    if base is None:
        candidate, *ancestors = descent(job.output.manifest.inputs["model"][0])
        if not ancestors:
            return rivals, "The candidate is no artifact, so its base is not known. Set base."
        if ancestors[-1].content == job.output.manifest.inputs["baseline"][0].content:
            return rivals, None
        try:
            base = ModelSource.find(ancestors[-1].uri, "base")
        except InputError as error:
            return rivals, str(error)
        if base.content != ancestors[-1].content:
            return rivals, f"{base.uri} has changed since {candidate.uri} was trained from it. Set base."
        base = base.trusting(job.settings.trust_remote_code)
    return rivals | ({BASE: base} if base.content != rivals[BASELINE].content else {}), None


def _start_shared_engine(sides: Sequence[Side], settings: EvaluateSettings, strategy: Strategy) -> EngineFactory:
    """All sides use one engine, so that they draw the same random numbers."""
    if settings.rollout_engine and (obstacle := _obstacle_to_vllm(sides)):
        log.info(f"{obstacle} The built-in sampler writes the replies of all.")
        settings = settings.model_copy(update={"rollout_engine": None})
    return start_engine(sides[0].pretrained, settings, strategy)


def _obstacle_to_vllm(sides: Sequence[Side]) -> str | None:
    ours, *others = (
        {key: value for key, value in side.pretrained.config.to_dict().items() if not key.endswith(_INCIDENTAL)}
        for side in sides
    )
    if differing := sorted({key for theirs in others for key in ours | theirs if ours.get(key) != theirs.get(key)}):
        return f"vLLM holds one architecture, and the models differ in {', '.join(differing[:4])}."
    coldest, hottest = VLLM_TEMPERATURES
    if not all(side.served.is_plain and coldest <= side.served.temperature <= hottest for side in sides):
        return "A model's generation_config.json has sampling options that vLLM is not given."
    return None


def _compare_with_good_replies(samples: Sequence[Sample], candidate: Side, rivals: Sequence[Side]) -> None:
    for side in (candidate, *rivals):
        for sample, overlap in zip(samples, overlaps(samples, side.name), strict=True):
            sample["replies"][side.name] |= overlap._asdict() if overlap else {}
    for rival in rivals:
        for row, sample in enumerate(samples):
            ours, theirs = candidate.likelihoods.get(row), rival.likelihoods.get(row)
            sample["against"][rival.name] = {"lost_words": lost_words(ours, theirs)} if ours and theirs else {}
        for sample, forgotten in zip(samples, forgotten_words(samples, rival.name), strict=True):
            sample["against"][rival.name]["forgotten_words"] = forgotten


def _conditions(candidate: Side, trained: TrainedPrompts, no_base: str | None) -> dict[str, str | None]:
    """What the checks rest on, each with the reason why it does not hold, if it does not."""
    unknown = f"The data of {', '.join(trained.unknown)} is gone." if trained.unknown else None
    if not Artifact.that_made(candidate.pretrained.uri):
        unknown = "The candidate is no artifact, so its training is not known."
    not_applied = ", ".join(candidate.served.not_applied)
    cut = candidate.metrics["cut_prompts"]
    return {
        **({"It was given its prompts whole": f"{cut:,} lost their start. Raise max_length."} if cut else {}),
        "The prompts that training saw are known": unknown,
        "It met its own base model": no_base,
        "It was sampled as it will be served": not_applied and f"The gate cannot apply {not_applied}.",
    }
