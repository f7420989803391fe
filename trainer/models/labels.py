"""Which class of a classifier is the score. It reads only config.json, and imports no torch."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kfp_rlhf.trainer.config import PpoSettings, RewardSettings, StageSettings
from kfp_rlhf.trainer.errors import InputError, suggest
from kfp_rlhf.trainer.models.source import ModelSource

_LABELS = {"reward_model": "reward_label", "judge": "judge_label"}
_NOT = "not:"


class ScoredClass(NamedTuple):
    """The output whose log-odds are the score. The sign is -1 if good replies do not belong to that class."""

    output: int = 0
    sign: int = 1


def require_labels(settings: StageSettings, models: Mapping[str, ModelSource]) -> None:
    """Refuse a stage that does not say at which class to read one of these models, given by their settings."""
    values = dict(settings)
    for name, model in models.items():
        if name in _LABELS:
            parse_label(model.config(), values[_LABELS[name]], _LABELS[name], model.uri)
        elif name == "critic_model" and isinstance(settings, PpoSettings):
            critic_label(model.config(), settings, model.uri)


def special_readings(settings: StageSettings, models: Mapping[str, ModelSource]) -> Iterator[tuple[str, str]]:
    """For the fingerprint: the settings whose classifier is not read in the usual way, and how it is."""
    judge = models["judge"].config() if "judge" in models else {}
    if judge.get("problem_type") == "multi_label_classification" and len(class_names(judge)) > 1:
        yield "judge", "scored by one logit"
    start = models["model"].config() if isinstance(settings, RewardSettings) else {}
    if len(class_names(start)) == 1 and needs_label(start):
        yield "model", "with a new head"


def class_names(config: Mapping[str, Any]) -> list[str]:
    """A sequence classifier's outputs, in order. Any other model has none."""
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return []
    if named := config.get("id2label"):
        return [str(named[index]) for index in sorted(named, key=int)]
    # Transformers leaves the names out of config.json when there are two and they are its own.
    return [f"LABEL_{index}" for index in range(config.get("num_labels") or 2)]


def needs_label(config: Mapping[str, Any]) -> bool:
    """A reward model needs none: it has one output, which is nameless or which `rlhf reward` trained."""
    classes = class_names(config)
    return len(classes) > 1 or (classes not in ([], ["LABEL_0"]) and "reward_calibration" not in config)


def parse_label(config: Mapping[str, Any], label: str | None, setting: str, uri: str) -> ScoredClass:
    """The output that `label`, the value of `setting`, names."""
    classes = class_names(config)
    if label is None and needs_label(config):
        if len(classes) == 1:
            raise InputError(
                f"{uri} has one output, named '{classes[0]}'. Set {setting} to '{classes[0]}' if a higher output "
                f"means a better reply, or to '{_NOT}{classes[0]}' if it means a worse one."
            )
        raise InputError(
            f"{uri} has the classes {', '.join(classes)}. Set {setting} to the one that a good reply belongs to, "
            f"or to {_NOT}CLASS for one that it does not belong to."
        )
    if label is None or not classes:
        return ScoredClass()
    name = _class_in(label, classes)
    if name not in classes:
        remedy = suggest(name, classes) if needs_label(config) else "It has one output, so leave that setting out."
        if name != label and len(classes) == 1:
            remedy = f"To turn its one output around, give '{_NOT}{classes[0]}'."
        raise InputError(f"{uri} has no class '{name}' for {setting}. {remedy}")
    if classes.count(name) > 1:
        raise InputError(f"{uri} has several classes named '{name}'. Give each its own name in its config.json.")
    return ScoredClass(classes.index(name), 1 if name == label else -1)


def critic_label(config: Mapping[str, Any], settings: PpoSettings, uri: str) -> str | None:
    """PPO's critic is read at the reward model's label, unless it is another model and needs none."""
    label, classes = settings.reward_label, class_names(config)
    if settings.critic_model in (None, settings.reward_model):
        return label
    if not needs_label(config):
        return None
    if label is None or _class_in(label, classes) not in classes:
        raise InputError(
            f"The critic model {uri} has the classes {', '.join(classes)}, and reward_label names none of them. "
            "Leave critic_model out, or give a `reward` artifact or a model with the reward model's classes."
        )
    parse_label(config, label, "reward_label", uri)
    return label


def _class_in(label: str, classes: list[str]) -> str:
    """A class's own name may start as a negation does."""
    return label if label in classes else label.removeprefix(_NOT)
