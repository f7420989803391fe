"""The one training loop. A stage says what a step does; order, schedule, checkpoints and progress are here."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from kfp_rlhf.trainer.checkpoints import Checkpoints, Stateful, Trained
from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.live import LiveLog
from kfp_rlhf.trainer.parallel import World
from kfp_rlhf.trainer.report import progress, say

T = TypeVar("T")

_SHOWN = ("loss", "accuracy", "reward", "kl", "stop_rate")


@dataclass(frozen=True)
class Step(Generic[T]):
    number: int  # From 1.
    samples: list[T]  # The same on every rank.
    lr: float


@dataclass(frozen=True)
class Task(Generic[T]):
    """What a stage asks of the loop."""

    data: Dataset[T]
    samples_per_step: int
    update: Callable[[Step[T]], Metrics]  # Returns at least `loss`, `grad_norm` and `tokens`.
    learners: Mapping[str, Trained]
    measure: Callable[[], Metrics] = dict  # Held-out figures, taken every `measure_every` steps.
    measure_every: int = 0
    state: Mapping[str, Stateful] = field(default_factory=dict)


def train(job: Job[TrainSettings], task: Task[T], world: World, folder: Path) -> list[Metrics]:
    """Run the task's steps, from the last checkpoint if there is one. Returns each step's figures."""
    settings = job.settings
    total = settings.max_steps or settings.epochs * task.data.steps_per_epoch(task.samples_per_step)
    checkpoints = Checkpoints(job.output, world, task.learners, task.state)
    steps = checkpoints.restore()
    log = LiveLog(folder, job.output, settings.tensorboard and world.is_leader)

    with (
        contextlib.closing(checkpoints),
        contextlib.closing(log),
        progress(settings.stage, total, done=len(steps)) as advance,
    ):
        for number in range(len(steps) + 1, total + 1):
            started = time.perf_counter()
            lr = learning_rate(settings, number, total)
            figures = task.update(Step(number, task.data.batch(number, task.samples_per_step, settings.seed), lr))
            _require_finite(figures, number, settings)
            steps.append({"step": number, "lr": lr, **figures, "seconds": time.perf_counter() - started})
            advance(1, {name: figures[name] for name in _SHOWN if name in figures})

            if _due(number, task.measure_every) and number < total and (measured := task.measure()):
                steps[-1] |= measured
                shown = (f"{name} {value:.4g}" for name, value in measured.items() if isinstance(value, float))
                say(f"After step {number}: {'  '.join(shown)}")
            if world.is_leader:
                log.update(steps)
            if _due(number, settings.save_interval) if number < total else settings.keep_checkpoint:
                checkpoints.save(steps)
        if world.is_leader:
            log.update(steps)  # A run that resumes after its last step has none to log in the loop.
    return steps


def learning_rate(settings: TrainSettings, step: int, total: int) -> float:
    """A linear warm-up, then a decay toward 0. No step is wasted on a rate of 0."""
    warmup = int(settings.warmup_fraction * total)
    if step <= warmup:
        return settings.lr * step / warmup
    spent = (step - warmup - 1) / (total - warmup)
    decay = {"constant": 1.0, "linear": 1 - spent, "cosine": (1 + math.cos(math.pi * spent)) / 2}
    return settings.lr * decay[settings.lr_schedule]


def _due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0


def _require_finite(figures: Metrics, step: int, settings: TrainSettings) -> None:
    # Under fp16 a gradient overflows now and then by design, and the loss scale adapts.
    for name in ("loss",) if settings.precision == "fp16" else ("loss", "grad_norm"):
        if not math.isfinite(figures[name]):
            raise RlhfError(
                f"{settings.stage} stopped at step {step}: its {name} is {figures[name]}. Nothing was published. "
                "Lower lr, or set precision to fp32."
            )
