"""From settings to a job: find the inputs, fingerprint the work, and name the output. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from kfp_rlhf.trainer.config import StageSettings, Use
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.data.snapshot import open_sources
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.templates import read_template
from kfp_rlhf.trainer.masking import public
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import InputEntry, Manifest, digest
from kfp_rlhf.trainer.store.output import Output

S_co = TypeVar("S_co", bound=StageSettings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[S_co]):
    """A stage's settings, with every input found. Inputs are keyed by the setting that names them."""

    settings: S_co
    models: dict[str, ModelSource]
    sources: dict[str, list[Source]]
    datasets: dict[str, DataInput]
    output: Output

    @classmethod
    def plan(cls, settings: S_co, under_root: bool = False) -> Self:  # type: ignore[misc]
        """With `under_root`, `settings.output` is a root, and the artifact goes to `<root>/<stage>/<fingerprint>`."""
        location = locate(settings.output)
        values = settings.model_dump(mode="json")
        datasets = {
            name: DataInput.find(values[name], settings.kinds(), values["heldout_fraction"])
            for name in settings.marked(Use.DATA)
        }
        sources = {name: open_sources(values[name]) for name in settings.marked(Use.SOURCES)}
        models = {name: ModelSource.find(values[name], name) for name in settings.marked(Use.MODEL) if values[name]}
        models = {name: model.trusting(values["trust_remote_code"]) for name, model in models.items()}

        found: dict[str, Sequence[Source | DataInput | ModelSource]] = dict(sources)
        found |= {name: [each] for name, each in models.items()} | {name: [each] for name, each in datasets.items()}
        inputs = {name: [InputEntry(uri=x.uri, content=x.content) for x in items] for name, items in found.items()}
        for name in settings.marked(Use.TEMPLATE):
            inputs[name] = [InputEntry(uri=values[name], content=f"sha256:{digest(read_template(values[name]))}")]

        contents = {name: [entry.content for entry in entries] for name, entries in inputs.items() if entries}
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


def _without_credentials(settings: StageSettings) -> dict[str, object]:
    values = settings.model_dump(mode="json")
    for name in settings.marked(Use.DATA, Use.MODEL):
        values[name] = values[name] and public(values[name])
    for name in settings.marked(Use.SOURCES):
        values[name] = [public(uri) for uri in values[name]]
    return values
