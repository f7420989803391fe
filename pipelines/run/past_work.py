"""What a root's earlier runs tell of a step: its last output, and how fast its hardware is."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kfp_rlhf.pipelines.report.runs import newest_first
from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import Damaged
from kfp_rlhf.trainer.runtime.workload import Workload
from kfp_rlhf.trainer.store import SAMPLES, STEPS, Artifact, Location, StepRecord

_RUNS_READ = 50
# With another value of one of these, a token takes another time.
_SPEED = {"precision", "lora_rank", "load_in_4bit", "strategy", "gradient_checkpointing", "freeze_layer_ratio"}
_SPEED |= {"ppo_epochs", "num_experts", "top_k", "rollout_engine", "placement"}


class PastWork:
    def __init__(self, root: Location, base_model: str | None) -> None:
        self._records: list[tuple[str, StepRecord, bool]] = []  # With their steps, and whether the base was this one.
        for run in newest_first(root)[:_RUNS_READ]:
            same_base = run.recorded_recipe().get("model") == base_model
            self._records += [(step, each, same_base) for step, each in run.records().items() if each.done and each.uri]

    def last_output(self, step: str, stage: str) -> Artifact | None:
        records = [record for name, record, _ in self._records if name == step]
        return next((artifact for _, artifact in _opened(records, stage)), None)

    def seconds(self, step: str, settings: StageSettings, work: Workload | None, hardware: str) -> float | None:
        """The time of the most alike earlier step. What grows with the tokens is scaled, and the rest stays."""
        fitting = [each for each in self._records if each[2] and each[1].hardware == hardware and not each[1].reused]
        fitting.sort(key=lambda each: each[0] != step)
        now = settings.model_dump(mode="json")
        for record, artifact in _opened([record for _, record, _ in fitting], settings.stage):
            if any(artifact.manifest.settings.get(name) != now.get(name) for name in _SPEED):
                continue
            if artifact.files(SAMPLES) and "replying" not in artifact.metrics:
                continue
            if not artifact.files(STEPS) and not artifact.files(SAMPLES):
                return record.seconds
            if not (work and work.tokens):
                return None
            growing, tokens = _growing_part(artifact, now, work)
            return max(0, record.seconds - growing) + growing * work.tokens / max(1, tokens)
        return None


def _growing_part(artifact: Artifact, now: dict[str, Any], work: Workload) -> tuple[float, float]:
    """Its seconds, and its tokens as `Workload` counts them."""
    then, metrics = artifact.manifest.settings, artifact.metrics
    steps = artifact.rows(STEPS) if artifact.files(STEPS) else []
    if "max_new_tokens" not in then:
        return sum(step["seconds"] for step in steps), sum(step["tokens"] for step in steps)
    limits = [now["max_new_tokens"], then["max_new_tokens"]]
    length = work.sample_tokens + (then["max_new_tokens"] - now["max_new_tokens"] if all(limits) else 0)
    if steps:
        prompts = min(then["rollout_size"], metrics["rows"]["train"]["used"])
        return sum(step["seconds"] for step in steps), len(steps) * prompts * then.get("group_size", 1) * length
    replies = sum(len(row["replies"]) for row in artifact.rows(SAMPLES) if row["judged"])
    return metrics["replying"]["seconds"], replies * length


def _opened(records: list[StepRecord], stage: str) -> Iterator[tuple[StepRecord, Artifact]]:
    """Those whose output is still there."""
    for record in (record for record in records if str(record.uri).split("/")[-2] == stage):
        with contextlib.suppress(Damaged):
            if artifact := Artifact.at(str(record.uri)):
                yield record, artifact
