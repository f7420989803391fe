"""A sequence classifier for a causal model that transformers has none for: its own body, and a linear `score`."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kfp_rlhf.trainer.models.files import classifier_name


@functools.cache
def scorer_class(language_model: type[PreTrainedModel]) -> Any:
    """It has the name and the tensors that transformers' generic classifier would have.

    It needs no `forward`, since `RewardModel` runs the body and the head itself.
    """
    parents = (each for each in language_model.__mro__ if each.__name__.endswith("PreTrainedModel"))
    family: Any = next(parents)

    def build(self: PreTrainedModel, config: PreTrainedConfig) -> None:
        family.__init__(self, config)
        whole = language_model(config)
        body = whole.base_model
        if body is whole and hasattr(whole, "language_model"):  # Llama 4 has no part that holds all but its head.
            self.base_model_prefix, body = "language_model", whole.language_model
        setattr(self, self.base_model_prefix, body)
        head = whole.get_output_embeddings()
        width = head.weight.shape[1] if head else config.get_text_config().hidden_size
        self.score = nn.Linear(width, config.num_labels, bias=False)
        self.post_init()

    members = {
        "__init__": build,
        "__module__": language_model.__module__,  # Transformers reads that file to see which kernels a class takes.
        "config_class": language_model.config_class,
        "base_model_prefix": language_model.base_model_prefix or "model",
        "_auto_class": None,
        "get_output_embeddings": lambda _: None,
    }
    return type(classifier_name(language_model.__name__), (family,), members)
