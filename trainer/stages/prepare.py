"""The prepare stage: raw files in, clean training and held-out data out."""

from pathlib import Path

from kfp_rlhf.trainer import report
from kfp_rlhf.trainer.config.prepare import PrepareSettings
from kfp_rlhf.trainer.data.prepare import DROPPED, prepare_data
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.job import Job


def prepare(job: Job[PrepareSettings], folder: Path) -> Metrics:
    fraction = job.settings.fraction()
    metrics = prepare_data(job.sources, fraction, folder)
    for kind, counts in metrics.items():
        derived = kind == "prompts" and not job.settings.prompts and metrics.keys() != {"prompts"}
        report.say(f"{kind}{' (from the other kinds)' if derived else ''}: {_summary(counts)}")
        if not counts["train"]:
            report.say(f"No {kind} are left to train on. Give more data, or hold out less of it.")
        if not counts["heldout"]:
            report.say(
                f"No {kind} are held out at a fraction of {fraction:g}, so nothing can be measured on them. "
                f"Raise --heldout-fraction, or give --heldout-{kind}."
            )
    return metrics


def _summary(counts: Metrics) -> str:
    kept = f"{counts['read']:,} read, {counts['train']:,} for training, {counts['heldout']:,} held out."
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["dropped"].items())
    return f"{kept} Dropped, and listed in {DROPPED}: {reasons}." if reasons else kept
