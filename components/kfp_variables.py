"""Keeps a recipe's AWS_* variables from KFP's own launcher, which runs in each step's container.

It would send its artifacts to the recipe's store, or sign for its own store with the recipe's keys.
"""

import os

_OURS = "RLHF_STEP_"


def hidden(variable: str) -> str:
    return f"{_OURS}{variable}" if variable.startswith("AWS_") else variable


def reveal() -> None:
    """For a step to call before it reaches a store."""
    os.environ.update({name.removeprefix(_OURS): text for name, text in os.environ.items() if name.startswith(_OURS)})
