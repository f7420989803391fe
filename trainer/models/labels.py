"""Which class of a classifier is the score. It reads only config.json, and imports no torch."""

from collections.abc import Mapping
from typing import Any

from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError, suggest
from kfp_rlhf.trainer.models.source import ModelSource

_LABELS = {"reward_model": "reward_label", "judge": "judge_label"}


def require_labels(settings: StageSettings, models: Mapping[str, ModelSource]) -> None:
    """Refuse a stage that does not say at which class to read one of these models, given by their settings."""
    values = dict(settings)
    for name, model in models.items():
        if name in _LABELS:
            label_index(model.config(), values[_LABELS[name]], _LABELS[name], model.uri)
        elif name == "critic_model":
            critic_label_index(model.config(), values["reward_label"], model.uri)


def is_multi_label(config: Mapping[str, Any]) -> bool:
    return config.get("problem_type") == "multi_label_classification" and len(class_names(config)) > 1


def class_names(config: Mapping[str, Any]) -> list[str]:
    """A sequence classifier's outputs, in order. Any other model has none."""
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return []
    if named := config.get("id2label"):
        return [str(named[index]) for index in sorted(named, key=int)]
    # Transformers leaves the names out of config.json when there are two and they are its own.
    return [f"LABEL_{index}" for index in range(config.get("num_labels") or 2)]


def label_index(config: Mapping[str, Any], label: str | None, setting: str, uri: str) -> int:
    """The output that `label`, the value of `setting`, names. Only a model with one output needs no label."""
    classes = class_names(config)
    if not classes:
        return 0
    if label is None and len(classes) > 1:
        raise InputError(
            f"{uri} has the classes {', '.join(classes)}. Set {setting} to the one that a good reply belongs to."
        )
    if label is not None and label not in classes:
        remedy = suggest(label, classes) if len(classes) > 1 else "It has one output, so leave that setting out."
        raise InputError(f"{uri} has no class '{label}' for {setting}. {remedy}")
    if classes.count(label or "") > 1:
        raise InputError(f"{uri} has several classes named '{label}'. Give each its own name in its config.json.")
    return 0 if label is None else classes.index(label)


def critic_label_index(config: Mapping[str, Any], label: str | None, uri: str) -> int:
    """The same for PPO's critic. One with several classes is read at the reward model's."""
    classes = class_names(config)
    if len(classes) < 2:
        return 0
    if label not in classes:
        raise InputError(
            f"The critic model {uri} has the classes {', '.join(classes)}, and reward_label names none of them. "
            "Leave critic_model out, or give one with a single output or with the reward model's classes."
        )
    return label_index(config, label, "reward_label", uri)
