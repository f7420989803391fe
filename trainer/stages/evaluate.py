"""Evaluation: a candidate and a baseline answer the same held-out prompts, and a judge compares their replies."""

import math
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from kfp_rlhf.trainer.config import EvaluateSettings
from kfp_rlhf.trainer.data import templates
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.inputs import RawData
from kfp_rlhf.trainer.data.records import Conversation, Metrics
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.parallel import Strategy, strategy_for
from kfp_rlhf.trainer.report import progress
from kfp_rlhf.trainer.rl import scoring
from kfp_rlhf.trainer.rl.sampler import Reply, Sampler
from kfp_rlhf.trainer.rl.scoring import Judge, open_judge
from kfp_rlhf.trainer.statistics import wilson_interval, win_rate
from kfp_rlhf.trainer.store.artifact import SAMPLES
from kfp_rlhf.trainer.store.jsonfiles import to_json_lines


class _Side(NamedTuple):
    pretrained: Pretrained
    prompts: list[list[int]]


def evaluate(job: Job[EvaluateSettings], folder: Path) -> Metrics:
    settings, strategy = job.settings, strategy_for(job.settings)
    prompts = _prompts(job)
    candidate = _open_side(job, "model", prompts, templates.DEFAULT)
    # A base model meets a candidate that continues text on the same terms.
    baseline = _open_side(job, "baseline", prompts, _fallback_beside(candidate))
    judge = open_judge(job.models["judge"], settings.max_length)

    ours, theirs, kl = _play(candidate, baseline, settings, strategy)
    texts = [
        [candidate.pretrained.renderer.text(our.ids), baseline.pretrained.renderer.text(their.ids)]
        for our, their in zip(ours, theirs, strict=True)
    ]
    scores = Judge.load(judge, strategy).compare(prompts, texts)

    rows = [
        {"prompt": prompt, "candidate": text[0], "baseline": text[1], "candidate_score": our, "baseline_score": their}
        for prompt, text, (our, their) in zip(prompts, texts, scores, strict=True)
    ]
    (folder / SAMPLES).write_bytes(to_json_lines(rows))
    return verdict([our - their for our, their in scores], settings.min_win_rate) | {
        "kl": kl,
        "candidate": _describe(ours, [our for our, _ in scores]),
        "baseline": _describe(theirs, [their for _, their in scores]),
    }


def verdict(margins: list[float], min_win_rate: float) -> Metrics:
    rate = win_rate(margins)
    interval = wilson_interval(rate, len(margins))
    reasons = []
    if not all(map(math.isfinite, margins)):
        reasons.append("The judge gave scores that are not finite.")
    if interval[0] <= min_win_rate:
        reasons.append(f"The win rate's interval starts at {interval[0]:.3f}, which is not above {min_win_rate}.")
    return {
        "win_rate": rate,
        "win_rate_interval": interval,
        "prompts": len(margins),
        "ties": margins.count(0),
        "passed": not reasons,
        "reasons": reasons,
    }


def _prompts(job: Job[EvaluateSettings]) -> list[Conversation]:
    whole_file = isinstance(job.data, RawData) and not job.settings.heldout_fraction
    records = job.data.records("prompts", "train" if whole_file else "heldout")
    prompts = Dataset("held-out prompts", records, lambda record: record["prompt"]).require_rows()
    if job.settings.max_prompts:
        return prompts.sample(job.settings.max_prompts, job.settings.seed)
    return prompts.take(range(len(prompts)))


def _open_side(job: Job[EvaluateSettings], name: str, prompts: list[Conversation], fallback: str) -> _Side:
    settings = job.settings
    pretrained = Pretrained(job.models[name], settings.max_length, settings.chat_template, fallback_template=fallback)
    renderer = require_causal(pretrained).renderer
    return _Side(pretrained, [renderer.prompt(prompt, settings.max_new_tokens).ids for prompt in prompts])


def _fallback_beside(candidate: _Side) -> str:
    return templates.PLAIN if candidate.pretrained.renderer.plain else templates.DEFAULT


def _play(
    candidate: _Side, baseline: _Side, settings: EvaluateSettings, strategy: Strategy
) -> tuple[list[Reply], list[Reply], float | None]:
    """Each side's replies, and the candidate's KL from the baseline. One model is in memory at a time."""

    def answer(side: _Side, model: LanguageModel, label: str) -> list[Reply]:
        # Both sides draw the same random numbers, so luck cancels and equal models tie.
        with progress(label, len(side.prompts)) as advance:
            sampler = Sampler(model, side.pretrained.renderer.stop_ids, settings, strategy)
            return sampler.sample(side.prompts, (settings.seed,), advance)

    ours = answer(candidate, strategy.frozen(LanguageModel.load(candidate.pretrained)), "candidate's replies")
    model = strategy.frozen(LanguageModel.load(baseline.pretrained))
    theirs = answer(baseline, model, "baseline's replies")
    if not candidate.pretrained.shares_vocabulary(baseline.pretrained):
        return ours, theirs, None
    examples = [Example.of(prompt, reply.ids) for prompt, reply in zip(baseline.prompts, ours, strict=True)]
    under_baseline = scoring.logprobs(model, examples, strategy, settings.temperature)
    return (
        ours,
        theirs,
        fmean(sum(our.logprobs) - their.sum().item() for our, their in zip(ours, under_baseline, strict=True)),
    )


def _describe(replies: list[Reply], scores: list[float]) -> Metrics:
    return {
        "score": fmean(scores),
        "response_length": fmean(len(reply.ids) for reply in replies),
        "stop_rate": fmean(reply.stopped for reply in replies),
    }
