"""Makes something happen at a chosen step of a stage that runs in this process."""

import contextlib
from unittest.mock import patch

from kfp_rlhf.trainer import loop
from kfp_rlhf.trainer.parallel import Learner, budget
from kfp_rlhf.trainer.rl import harm_check


class _Stopped(BaseException):
    pass


@contextlib.contextmanager
def meddling(stop_before=None, overflow_at=None, free_bytes=budget._HOST_BYTES, replies_checked=None):
    """Stop before a step, give a step a loss scale that overflows, leave less memory free, or shorten PPO's check.

    Gives the steps that ran.
    """
    learning_rate, loss_scale, steps = loop.learning_rate, Learner.loss_scale.fget, []

    def begin(settings, step, total):
        if step == stop_before:
            raise _Stopped
        steps.append(step)
        return learning_rate(settings, step, total)

    scale = property(lambda learner: 2.0**40 if steps[-1:] == [overflow_at] else loss_scale(learner))
    with (
        patch.object(loop, "learning_rate", begin),
        patch.object(Learner, "loss_scale", scale),
        patch.object(budget, "_HOST_BYTES", free_bytes),
        patch.object(harm_check, "_REPLIES_CHECKED", replies_checked or harm_check._REPLIES_CHECKED),
        contextlib.suppress(_Stopped),
    ):
        yield steps
