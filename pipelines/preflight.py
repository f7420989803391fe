"""Finds every input from outside a recipe, so that a later stage's mistake shows before an earlier one spends hours."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.roots import require_own_line
from kfp_rlhf.pipelines.wiring import BASE, PRODUCTION
from kfp_rlhf.trainer.config import STAGES, PrepareSettings, RewardGateSettings, StageSettings, Use
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.data.snapshot import open_sources
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.templates import read_template
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.gates import reward_figures
from kfp_rlhf.trainer.models.labels import require_labels
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.store.location import locate, scheme
from kfp_rlhf.trainer.store.manifest import digest
from kfp_rlhf.trainer.store.runs import kept_pins


@dataclass(frozen=True)
class Found:
    sources: dict[str, list[Source]]  # Of `prepare`, by setting.
    models: dict[str, ModelSource]  # By the input that names them. The base model stands in for `production`.
    reads: list[str]  # The addresses of the models and the prepared data.
    key: str  # Equal for two runs that would do the same, whatever is in production.
    pins: dict[str, str]  # For each input on the hub, its address with the commit that was found.


def preflight(recipe: Recipe, root: str) -> Found:
    location, probe = locate(root), f"probe-{uuid.uuid4().hex}"
    location.write(probe, b"")
    location.delete([probe])
    location.require_atomic_swap()
    require_own_line(recipe, location)

    requests = recipe.requests(root)
    prepare = requests["prepare"].settings.model_dump() if "prepare" in requests else {}
    sources = {name: open_sources(prepare[name]) for name in PrepareSettings.marked(Use.SOURCES) if prepare.get(name)}
    kept, pins = kept_pins(location), {}
    models: dict[str, ModelSource] = {}
    reads: list[str] = []

    def find_model(uri: str, setting: str) -> ModelSource:
        if uri not in models:
            models[uri] = ModelSource.find(kept.get(uri, uri), setting)
            if models[uri].hub_name:
                pins[uri] = models[uri].pinned
        return models[uri]

    def contents(settings: StageSettings) -> Iterator[tuple[str, object]]:
        """Each setting that counts, with an input's content in place of its address."""
        trusted = getattr(settings, "trust_remote_code", False)
        inputs = settings.marked(Use.SOURCES, Use.TEMPLATE, Use.MODEL, Use.DATA)
        for name, value in settings.model_dump(mode="json", include=set(inputs)).items():
            if name in settings.marked(Use.SOURCES):
                value = [source.content for source in sources.get(name, [])]
            elif name in settings.marked(Use.TEMPLATE):
                value = read_template(value)
            elif name in settings.artifact_inputs() and value not in (None, PRODUCTION, *recipe.steps):
                found: DataInput | ModelSource
                if name in settings.marked(Use.DATA):
                    found = DataInput.find(pins.get(value) or kept.get(value, value), settings.kinds(), 0)
                    if scheme(value) == "hf":
                        pins[value] = found.uri
                else:
                    found = find_model(value, name).trusting(trusted)
                    require_labels(settings, {name: found})
                reads.append(found.uri)
                value = found.content
            elif value == "prepare" and name in settings.marked(Use.DATA):
                _require_kinds(settings, sources)
            if value is not None:
                yield name, value
        yield from settings.fingerprinted().items()
        if trusted:  # A model that an earlier step makes may bring code too.
            yield "trust_remote_code", True

    work = {name: dict(contents(request.settings)) for name, request in requests.items()}
    if "reward_gate" in recipe.steps and recipe.steps["reward_gate"].inputs["reward_model"] not in recipe.steps:
        reward_figures(recipe.steps["reward_gate"].inputs["reward_model"])
    if recipe.model:
        models[BASE] = models[PRODUCTION] = find_model(recipe.model, "model")
    # The steps before moe keep a model's shape. Which model is in production shows only when the run starts.
    if "moe" in requests and (origin := recipe.descent("moe")[-1]) != PRODUCTION:
        requests["moe"].require_mesh("moe", models[origin].config)
    base = recipe.model and models[BASE].content
    versions = {stage: settings.version for stage, settings in STAGES.items()}
    gate = RewardGateSettings.parse(recipe.settings.get("reward_gate", {}), "reward_gate")
    key = digest([work, base, versions, list(recipe.steps), gate.model_dump(exclude_none=True)])
    return Found(sources, models, reads, key, pins)


def _require_kinds(settings: StageSettings, sources: dict[str, list[Source]]) -> None:
    for kind in settings.kinds():
        # Prompts can come from the other kinds, and an evaluation reads only held-out rows.
        if kind not in ("prompts", *sources) and not (settings.stage == "evaluate" and f"heldout_{kind}" in sources):
            raise InputError(
                f"{settings.stage} reads {kind}, and the recipe has none. Set data.{kind}, or leave the stage out "
                f"with `{settings.stage}: false`."
            )
