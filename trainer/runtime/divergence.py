"""A step whose loss is not finite, and the rows that made it so."""

import math
from collections.abc import Callable
from typing import TypeVar

from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.errors import NotFinite, RlhfError

T = TypeVar("T")

_QUOTED = 8


def require_finite(metrics: Metrics, settings: TrainSettings) -> Metrics:
    # Under fp16 a gradient overflows now and then by design, and the loss scale adapts.
    for name in ("loss",) if settings.precision == "fp16" else ("loss", "grad_norm", "critic_grad_norm"):
        if not math.isfinite(metrics.get(name, 0)):
            raise NotFinite(f"Its {name} is {metrics[name]}.")
    return metrics


def diverged(
    error: NotFinite, settings: TrainSettings, step: int, data: Dataset[T], rows: list[int], run: Callable[[T], Metrics]
) -> RlhfError:
    """Runs each of the step's rows alone, to tell a few bad rows from a broken model. Sampled replies would differ."""

    def fails(sample: T) -> bool:
        try:
            require_finite(run(sample), settings)
        except NotFinite:
            return True
        return False

    failing = [row for row in rows if settings.repeatable_steps and fails(*data.take([row]))]
    if 0 < len(failing) < len(rows):
        cause = f"Of its {len(rows)} {data.name}, these do that alone: {_named(data, failing)}. Remove them, lower lr,"
    else:
        cause = f"Its {data.name} were {_named(data, rows)}. Lower lr,"
    return RlhfError(
        f"{settings.stage} stopped at step {step}. {error} {cause} or set precision to fp32. "
        "Nothing was published, and the checkpoints from before that step are kept."
    )


def _named(data: Dataset[T], rows: list[int]) -> str:
    origins = sorted(map(data.origin, rows))
    quoted = [f"row {number} ({opening!r})" for number, opening in origins[:_QUOTED]]
    return ", ".join([*quoted, *(str(number) for number, _ in origins[_QUOTED:])])
