"""Pinning what a stage reads from the Hugging Face hub to a commit, so that every process reads the same."""

from collections.abc import Mapping
from typing import Any

from kfp_rlhf.trainer.config import StageSettings, Use
from kfp_rlhf.trainer.config.uris import is_hub_name, scheme
from kfp_rlhf.trainer.data.hub import pinned_data
from kfp_rlhf.trainer.models.source import pinned_model
from kfp_rlhf.trainer.store.manifest import Manifest


def reads_the_hub(settings: StageSettings) -> bool:
    values = settings.model_dump(mode="json")
    data = [values[name] for name in settings.marked(Use.DATA)]
    models = [values[name] for name in settings.marked(Use.MODEL) if values[name]]
    return any(scheme(uri) == "hf" for uri in data) or any(map(is_hub_name, models))


def new_pins(settings: StageSettings, earlier: Mapping[str, str]) -> dict[str, Any]:
    """New values for the settings that name something on the hub without its commit."""
    values = settings.model_dump(mode="json")
    pins: dict[str, Any] = {name: list(map(pinned_data, values[name])) for name in settings.marked(Use.SOURCES)}
    pins |= {name: pinned_data(values[name], earlier.get(name, "")) for name in settings.marked(Use.DATA)}
    # Two settings that name one branch get one commit.
    latest: dict[str, str] = {}
    for name in settings.marked(Use.MODEL):
        if uri := values[name]:
            pins[name] = latest[uri] = pinned_model(uri, name, earlier.get(name) or latest.get(uri, ""))
    return {name: pin for name, pin in pins.items() if pin != values[name]}


def pins_in(manifest: Manifest) -> dict[str, str]:
    """The pinned address of each input that a setting names. Only an input's entry is sure to have the commit."""
    pins = {}
    for name, entries in manifest.inputs.items():
        if isinstance(address := manifest.settings.get(name), str) and entries[0].content.startswith("revision:"):
            commit = entries[0].content.split()[0].removeprefix("revision:")
            is_data = scheme(address) == "hf"
            pins[name] = address if commit in address else entries[0].uri if is_data else f"{address}@{commit}"
    return pins
