"""Which class of a classifier is the score. It reads only config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kfp_rlhf.trainer.errors import InputError, suggest

_NOT = "not:"


class ScoredClass(NamedTuple):
    """The output whose log-odds are the score. The sign is -1 if good replies do not belong to that class."""

    output: int = 0
    sign: int = 1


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
    name = class_in(label, classes)
    if name not in classes:
        remedy = suggest(name, classes) if needs_label(config) else "It has one output, so leave that setting out."
        if name != label and len(classes) == 1:
            remedy = f"To turn its one output around, give '{_NOT}{classes[0]}'."
        raise InputError(f"{uri} has no class '{name}' for {setting}. {remedy}")
    if classes.count(name) > 1:
        raise InputError(f"{uri} has several classes named '{name}'. Give each its own name in its config.json.")
    return ScoredClass(classes.index(name), 1 if name == label else -1)


def class_in(label: str, classes: list[str]) -> str:
    """A class's own name may start as a negation does."""
    return label if label in classes else label.removeprefix(_NOT)
