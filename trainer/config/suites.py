"""The settings of regression suites."""

from typing import Annotated

from pydantic import Field

from kfp_rlhf.trainer.config.base import Settings, Sources, Use
from kfp_rlhf.trainer.config.uris import scheme

LM_EVAL = "lm-eval"  # The scheme of its own tasks, and the name of the extra.


def is_task(suite: str) -> bool:
    return scheme(suite) == LM_EVAL or suite.partition("?")[0].lower().endswith((".yaml", ".yml"))


class SuiteSettings(Settings):
    suite: Annotated[Sources, Use.SUITES] = []
    """What must not get worse: a file of cases, FILE.py:NAME, or lm-eval://TASK or an lm-eval task's YAML file."""
    suite_draws: int | None = Field(None, ge=1, le=1000)
    """The replies that each model gives to each case. By default 16. More find a smaller regression."""
