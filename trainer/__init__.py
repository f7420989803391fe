"""The training library that every stage runs. It knows nothing of Kubernetes or KFP.

The names in `__all__` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from kfp_rlhf.trainer.errors import InputError, RlhfError

if TYPE_CHECKING:
    from kfp_rlhf.trainer.store.artifact import Artifact

__all__ = ["Artifact", "InputError", "RlhfError"]

# OpenMoE joins transformers' Auto classes as soon as transformers is imported, which a light command never does.
wrapt.register_post_import_hook(lambda _: importlib.import_module(f"{__name__}.models.openmoe"), "transformers")


def __getattr__(name: str) -> Any:
    """The store is imported once it is asked for, which keeps `rlhf --help` quick."""
    if name != "Artifact":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.store.artifact").Artifact
