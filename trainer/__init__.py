"""The training library that every stage runs. It knows nothing of Kubernetes or KFP."""

import importlib

import wrapt

# OpenMoE joins transformers' Auto classes as soon as transformers is imported, which a light command never does.
wrapt.register_post_import_hook(lambda _: importlib.import_module(f"{__name__}.models.openmoe"), "transformers")
