"""Evaluation: a candidate and a baseline answer the same held-out prompts, and a judge compares their replies."""

import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

from kfp_rlhf.trainer.config import INSTRUCTIONS, PROMPTS, Metrics, templates
from kfp_rlhf.trainer.config.stages.evaluate import EvaluateSettings
from kfp_rlhf.trainer.data import Example, PromptRow, RawData, Record, count_cut
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.evaluation.gates import promotion_gate
from kfp_rlhf.trainer.evaluation.heldout import heldout_loss
from kfp_rlhf.trainer.evaluation.replay import is_current
from kfp_rlhf.trainer.evaluation.statistics import comparison_metrics, mean
from kfp_rlhf.trainer.generation.engine import EngineFactory, start_engine
from kfp_rlhf.trainer.generation.mismatch import gap_metrics
from kfp_rlhf.trainer.generation.sampler import Reply
from kfp_rlhf.trainer.log import log, progress
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.parallel import Strategy, scoring, strategy_for
from kfp_rlhf.trainer.rewards.function import load_function
from kfp_rlhf.trainer.rewards.loading import open_reward
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store import SAMPLES, Artifact, to_json_lines
from kfp_rlhf.trainer.store.lineage import ancestry

# What a config.json may say that does not change how its model computes.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "_token_id")


def evaluate(job: Job[EvaluateSettings], folder: Path) -> Metrics:
    settings, strategy, prompts = job.settings, strategy_for(job.settings), _prompts(job)
    if earlier := strategy.world.gather(_still_current(job) if strategy.world.is_leader else None)[0]:
        log.info("The judge gives the scores that it gave before, so its verdict stands.")
        (folder / SAMPLES).write_bytes(earlier.read(SAMPLES))
        return earlier.metrics
    candidate = _Side(job, "model", prompts, templates.DEFAULT)
    # A base model meets a candidate that continues text on the same terms.
    fallback = templates.PLAIN if candidate.renderer.plain else templates.DEFAULT
    baseline = _Side(job, "baseline", prompts, fallback)
    sides = {"candidate": candidate, "baseline": baseline}
    if "base" in job.models and job.models["base"].content != job.models["baseline"].content:
        sides["base"] = _Side(job, "base", prompts, fallback)
    load_judge = open_reward(job.models["judge"], settings.max_length, settings.judge_label, candidate.renderer.plain)

    engine_for = _start_shared_engine([side.pretrained for side in sides.values()], settings, strategy)
    candidate.answer(engine_for, strategy)
    kl = baseline.kl_of(candidate, baseline.answer(engine_for, strategy), strategy)
    if "base" in sides:
        sides["base"].answer(engine_for, strategy)
    texts = {name: [side.renderer.text(reply.ids) for reply in side.replies] for name, side in sides.items()}
    judged = load_judge(strategy).score(prompts, list(zip(*texts.values(), strict=True)))
    scores = {name: [row[place] for row in judged] for place, name in enumerate(sides)}

    columns: dict[str, Sequence[object]] = {
        "prompt": [prompt.messages for prompt in prompts],
        **({"columns": [prompt.columns for prompt in prompts]} if any(each.columns for each in prompts) else {}),
        **texts,
        **{f"{name}_score": own for name, own in scores.items()},
    }
    rows = [{name: column[row] for name, column in columns.items()} for row in range(len(prompts))]
    (folder / SAMPLES).write_bytes(to_json_lines(rows))

    def against(name: str) -> Metrics:
        return comparison_metrics(list(map(operator.sub, scores["candidate"], scores[name])))

    metrics: Metrics = against("baseline") | {"kl": kl}
    metrics |= {name: side.describe(scores[name]) for name, side in sides.items()}
    if "base" in sides:
        metrics["base"] |= against("base")
    if kl is None:  # Losses over different tokens cannot be compared either.
        metrics["baseline"]["heldout_loss"] = None
    reasons = promotion_gate(metrics, settings)
    return metrics | {"passed": not reasons, "reasons": reasons}


class _Side:
    """One of the models that are compared. Its weights are in memory only while it answers."""

    def __init__(self, job: Job[EvaluateSettings], name: str, prompts: list[PromptRow], fallback: str) -> None:
        self.name, self.settings = name, job.settings
        self.pretrained = Pretrained(
            job.models[name], self.settings.max_length, self.settings.chat_template, fallback_template=fallback
        )
        self.renderer = require_causal(self.pretrained).renderer
        rendered = [self.renderer.prompt(prompt.messages, self.settings.max_new_tokens) for prompt in prompts]
        count_cut(rendered)
        self.prompts = [prompt.ids for prompt in rendered]
        records = _heldout(job, INSTRUCTIONS) if INSTRUCTIONS in self.settings.kinds() else ()
        self.conversations = Dataset(
            "held-out conversations", records, lambda row: self.renderer.example(row["messages"], "last")
        )
        self.replies: list[Reply] = []
        self.loss: Metrics = {}

    def answer(self, engine_for: EngineFactory, strategy: Strategy) -> LanguageModel:
        model = strategy.frozen(LanguageModel.load(self.pretrained))
        # Both sides draw the same random numbers, so luck cancels and equal models tie.
        with progress(f"replies of the {self.name}", len(self.prompts)) as advance:
            engine = engine_for(model, self.renderer.stop_ids)
            engine.update_weights(iter(model.model.state_dict().items()))
            self.replies = engine.sample(self.prompts, (self.settings.seed,), advance=advance)
        self.loss = heldout_loss(model, self.conversations, strategy)
        return model

    def kl_of(self, other: "_Side", model: LanguageModel, strategy: Strategy) -> float | None:
        """The KL of the other side from this one, over its replies. It is None if the vocabularies differ."""
        if not other.pretrained.shares_vocabulary(self.pretrained):
            return None
        examples = [Example.of(prompt, reply.ids) for prompt, reply in zip(self.prompts, other.replies, strict=True)]
        here = scoring.logprobs(model, examples, strategy, self.settings.temperature)
        return mean([sum(reply.logprobs) - own.sum().item() for reply, own in zip(other.replies, here, strict=True)])

    def describe(self, scores: list[float]) -> Metrics:
        return self.loss | {
            "score": mean(scores),
            "response_length": mean([len(reply.ids) for reply in self.replies]),
            "stop_rate": mean([reply.stopped for reply in self.replies]),
            **gap_metrics(self.replies),
        }


def _start_shared_engine(models: list[Pretrained], settings: EvaluateSettings, strategy: Strategy) -> EngineFactory:
    """All sides use one engine, so that they draw the same random numbers. vLLM holds one architecture a process."""
    ours, *others = (
        {key: value for key, value in model.config.to_dict().items() if not key.endswith(_INCIDENTAL)}
        for model in models
    )
    differing = sorted({key for theirs in others for key in ours | theirs if ours.get(key) != theirs.get(key)})
    if settings.rollout_engine and differing:
        log.info(
            f"vLLM holds one architecture, and the models differ in {', '.join(differing[:4])}. "
            "The built-in sampler writes the replies of all."
        )
        settings = settings.model_copy(update={"rollout_engine": None})
    return start_engine(models[0], settings, strategy)


def _still_current(job: Job[EvaluateSettings]) -> Artifact | None:
    if not (earlier := job.output.superseded()):
        return None
    score = load_function(job.models["judge"])
    return next((each for each in earlier if is_current(each, score)), None)


def _heldout(job: Job[EvaluateSettings], kind: str) -> Iterator[Record]:
    whole_file = isinstance(job.data, RawData) and not job.settings.heldout_fraction
    return job.data.records(kind, "train" if whole_file else "heldout")


def _require_unseen(job: Job[EvaluateSettings]) -> None:
    """A raw file that training read is held out only as far as training held it out."""
    models = filter(None, (Artifact.at(model.uri) for model in job.models.values()))
    for artifact in (each for model in models for each in ancestry(model)):
        was_read = any(entry.content == job.data.content for entry in artifact.manifest.inputs.get("data", []))
        fraction = artifact.manifest.settings.get("heldout_fraction") or 0
        if was_read and not 0 < job.settings.heldout_fraction <= fraction:
            remedy = f"Set heldout_fraction to {fraction}, as it did" if fraction else "Give other prompts"
            raise InputError(
                f"{artifact.uri} was trained on {job.data.uri}, so its prompts are not held out. {remedy}."
            )


def _prompts(job: Job[EvaluateSettings]) -> list[PromptRow]:
    if isinstance(job.data, RawData):
        _require_unseen(job)
    prompts = Dataset("held-out prompts", _heldout(job, PROMPTS), PromptRow.of)
    if job.settings.max_prompts:
        return prompts.sample(job.settings.max_prompts, job.settings.seed)
    return prompts.take(range(len(prompts)))
