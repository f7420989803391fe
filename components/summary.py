"""A stage's figures in words: one line, or Markdown for the KFP UI."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from kfp_rlhf.trainer.config import KINDS
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.store.artifact import Artifact

T = TypeVar("T")

SAME_JUDGE = (
    "The judge is the reward model that PPO optimised, so a win may come from its blind spots. "
    "An independent judge (evaluate.judge) is stronger evidence."
)


def stage_summary(artifact: Artifact, reused: bool) -> str:
    stage, metrics = artifact.manifest.stage, artifact.metrics
    figures = [(name, value) for name, value in metrics.items() if isinstance(value, int | float)]
    sentences = [
        headline(stage, metrics),
        *metrics.get("reasons", []),
        f"{'Reused' if reused else 'Wrote'} {artifact.uri}",
    ]
    return "\n\n".join([f"# {stage}", *map(markdown, sentences), table(["Figure", "Value"], figures)]) + "\n"


def markdown(text: str) -> str:
    """Text that stays text, on one line."""
    return re.sub(r"[\\`*_\[\]<>|#~&!$]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([markdown(figure(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figure(value: object) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def spread(rows: Sequence[T], count: int) -> list[T]:
    """A few rows at even distances, and so not picked for how good they look."""
    return list(rows[:: max(1, len(rows) // count)][:count])


def headline(stage: str, metrics: Metrics) -> str:
    lines = {"prepare": _data, "sft": _loss, "reward": _accuracy, "ppo": _reward, "moe": _experts, "evaluate": _wins}
    return lines[stage](metrics)


def _data(metrics: Metrics) -> str:
    kinds = {kind: metrics[kind] for kind in KINDS if kind in metrics}
    # A prompt that two other kinds share is no row lost.
    dropped = sum(sum(counts["dropped"].values()) for counts in kinds.values() if not counts.get("derived"))
    kept = ", ".join(f"{counts['train']}+{counts['heldout']} {kind}" for kind, counts in kinds.items())
    return f"{kept} (train+held-out); {dropped} dropped"


def _loss(metrics: Metrics) -> str:
    if metrics["heldout_loss"] is None:
        return f"{metrics['steps']} steps; nothing held out"
    return f"held-out loss {metrics['heldout_loss_before']:.3f} -> {metrics['heldout_loss']:.3f}"


def _accuracy(metrics: Metrics) -> str:
    if not metrics["heldout_pairs"]:
        return f"{metrics['steps']} steps; nothing held out"
    accuracy = _share(metrics["heldout_accuracy"], metrics["heldout_accuracy_interval"])
    return f"accuracy {accuracy} on {metrics['heldout_pairs']} pairs; longer wins {metrics['longer_wins_accuracy']:.1%}"


def _reward(metrics: Metrics) -> str:
    if reason := metrics.get("unchanged_because"):
        return f"model left as it was. {reason}"
    return (
        f"reward {metrics['reward_before']:z.2f} -> {metrics['reward']:z.2f}; "
        f"KL {metrics['kl']:z.2f} nats; {metrics['stop_rate']:.0%} stop"
    )


def _experts(metrics: Metrics) -> str:
    return f"{_loss(metrics)}; top {metrics['top_k']} of {metrics['num_experts']} experts"


def _wins(metrics: Metrics) -> str:
    if not metrics["prompts"]:
        return "nothing held out; not passed"
    wins = _share(metrics["win_rate"], metrics["win_rate_interval"])
    return f"win rate {wins} on {metrics['prompts']} prompts; {'passed' if metrics['passed'] else 'not passed'}"


def _share(rate: float, interval: list[float]) -> str:
    return f"{rate:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"
