"""The prepare stage: raw files in, clean training and held-out data out."""

from pathlib import Path

from kfp_rlhf.trainer import report
from kfp_rlhf.trainer.config.prepare import PrepareSettings
from kfp_rlhf.trainer.data.prepare import DROPPED, prepare_data
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.job import Job


def prepare(job: Job[PrepareSettings], folder: Path) -> Metrics:
    metrics = prepare_data(job.sources, job.settings.fraction(), folder)
    for kind, counts in metrics.items():
        derived = kind == "prompts" and not job.settings.prompts and metrics.keys() != {"prompts"}
        if derived:
            counts["derived"] = True
        report.say(f"{kind}{' (from the other kinds)' if derived else ''}: {_summary(counts)}")
    return metrics


def _summary(counts: Metrics) -> str:
    kept = f"{counts['read']:,} read, {counts['train']:,} for training, {counts['heldout']:,} held out."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["dropped"].items())
    return f"{kept} Dropped, and listed in {DROPPED}: {reasons}." if reasons else kept
