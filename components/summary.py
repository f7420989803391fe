"""A stage's figures in one line."""

from kfp_rlhf.trainer.config import KINDS
from kfp_rlhf.trainer.data.records import Metrics


def headline(stage: str, metrics: Metrics) -> str:
    lines = {"prepare": _data, "sft": _loss, "reward": _accuracy, "ppo": _reward, "moe": _experts, "evaluate": _wins}
    return lines[stage](metrics)


def _data(metrics: Metrics) -> str:
    kinds = {kind: metrics[kind] for kind in KINDS if kind in metrics}
    dropped = sum(sum(counts["dropped"].values()) for counts in kinds.values())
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
    return (
        f"reward {metrics['reward_before']:.2f} -> {metrics['reward']:.2f}; "
        f"KL {metrics['kl']:.2f} nats; {metrics['stop_rate']:.0%} stop"
    )


def _experts(metrics: Metrics) -> str:
    return f"{_loss(metrics)}; top {metrics['top_k']} of {metrics['num_experts']} experts"


def _wins(metrics: Metrics) -> str:
    wins = _share(metrics["win_rate"], metrics["win_rate_interval"])
    return f"win rate {wins} on {metrics['prompts']} prompts; {'passed' if metrics['passed'] else 'not passed'}"


def _share(rate: float, interval: list[float]) -> str:
    return f"{rate:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"
