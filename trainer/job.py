"""From settings to a job: find the inputs, fingerprint the work, and name the output. Imports no torch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from kfp_rlhf.trainer.config import StageSettings, Use
from kfp_rlhf.trainer.config.paths import is_hub_name
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.data.hub import pinned_data
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.data.snapshot import open_sources
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.templates import read_template
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.models.labels import require_labels, special_readings
from kfp_rlhf.trainer.models.source import ModelSource, pinned_model
from kfp_rlhf.trainer.store.location import locate, scheme
from kfp_rlhf.trainer.store.manifest import InputEntry, Manifest, digest
from kfp_rlhf.trainer.store.output import Output
from kfp_rlhf.trainer.store.publishing import STARTED

S_co = TypeVar("S_co", bound=StageSettings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[S_co]):
    """A stage's settings, with every input found. Inputs are keyed by the setting that names them.

    The settings name what is on the hub by its commit, so that every process that gets them reads the same.
    """

    settings: S_co
    models: dict[str, ModelSource]
    sources: dict[str, list[Source]]
    datasets: dict[str, DataInput]
    output: Output

    @classmethod
    def plan(cls, settings: S_co, under_root: bool = False) -> Self:  # type: ignore[misc]
        """With `under_root`, `settings.output` is a root, and the artifact goes to `<root>/<stage>/<fingerprint>`."""
        if not under_root and (resumed := cls._resumed(settings)):
            return resumed
        return cls._of(settings.model_copy(update=_pins(settings, {})), under_root)

    @classmethod
    def _resumed(cls, settings: S_co) -> Self | None:  # type: ignore[misc]
        """The job that left the output unfinished, if it is this one but for the branches that have moved since."""
        if not _reads_the_hub(settings) or not (started := Manifest.read(locate(settings.output), STARTED)):
            return None
        with contextlib.suppress(InputError):  # A commit may be gone.
            job = cls._of(settings.model_copy(update=(pins := _pins(settings, _pins_of(started)))), under_root=False)
            if job.output.manifest.fingerprint == started.fingerprint:
                for name, pin in pins.items():
                    say(f"{settings.stage}: {name} stays {pin}, with which this output was begun.")
                return job
        return None

    @classmethod
    def _of(cls, settings: S_co, under_root: bool) -> Self:  # type: ignore[misc]
        location = locate(settings.output)
        values = settings.model_dump(mode="json")
        datasets = {
            name: DataInput.find(values[name], settings.kinds(), values["heldout_fraction"])
            for name in settings.marked(Use.DATA)
        }
        sources = {name: open_sources(values[name]) for name in settings.marked(Use.SOURCES)}
        models = {name: ModelSource.find(values[name], name) for name in settings.marked(Use.MODEL) if values[name]}
        models = {name: model.trusting(values["trust_remote_code"]) for name, model in models.items()}
        require_labels(settings, models)

        found: dict[str, Sequence[Source | DataInput | ModelSource]] = dict(sources)
        found |= {name: [each] for name, each in datasets.items()}
        # Lineage and promotion know a model by its files, whichever code ran it. So its code is an input of its own.
        found |= {name: [each.without_code or each] for name, each in models.items()}
        found |= {f"{name}_code": [each] for name, each in models.items() if each.without_code}
        inputs = {name: [InputEntry(uri=x.uri, content=x.content) for x in items] for name, items in found.items()}
        for name in settings.marked(Use.TEMPLATE):
            inputs[name] = [InputEntry(uri=values[name], content=f"sha256:{digest(read_template(values[name]))}")]

        contents = {name: [entry.content for entry in entries] for name, entries in inputs.items() if entries}
        for name, reading in special_readings(settings, models):
            contents[name].append(reading)
        fingerprint = digest([settings.stage, settings.version, settings.fingerprinted(), contents])[:32]
        if under_root:
            location = location / settings.stage / fingerprint
            settings = settings.model_copy(update={"output": location.uri})

        manifest = Manifest(
            stage=settings.stage,
            stage_version=settings.version,
            fingerprint=fingerprint,
            settings=_without_credentials(settings),
            inputs=inputs,
        )
        return cls(settings, models, sources, datasets, Output(location, manifest))

    @property
    def data(self) -> DataInput:
        return self.datasets["data"]


def _reads_the_hub(settings: StageSettings) -> bool:
    values = settings.model_dump(mode="json")
    data = [values[name] for name in settings.marked(Use.DATA)]
    models = [values[name] for name in settings.marked(Use.MODEL) if values[name]]
    return any(scheme(uri) == "hf" for uri in data) or any(map(is_hub_name, models))


def _pins(settings: StageSettings, earlier: Mapping[str, str]) -> dict[str, Any]:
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


def _pins_of(manifest: Manifest) -> dict[str, str]:
    """The pinned address of each input that a setting names. Only an input's entry is sure to have the commit."""
    pins = {}
    for name, entries in manifest.inputs.items():
        if isinstance(address := manifest.settings.get(name), str) and entries[0].content.startswith("revision:"):
            commit = entries[0].content.split()[0].removeprefix("revision:")
            is_data = scheme(address) == "hf"
            pins[name] = address if commit in address else entries[0].uri if is_data else f"{address}@{commit}"
    return pins


def _without_credentials(settings: StageSettings) -> dict[str, object]:
    values = settings.model_dump(mode="json")
    for name in settings.marked(Use.DATA, Use.MODEL):
        values[name] = values[name] and public(values[name])
    for name in settings.marked(Use.SOURCES):
        values[name] = [public(uri) for uri in values[name]]
    return values
