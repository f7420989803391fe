"""A recipe: which steps run, what each reads, and with which settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from kfp_rlhf.components.launch import LaunchSettings, Request, all_settings
from kfp_rlhf.components.launch.credentials import require_no_credentials
from kfp_rlhf.components.launch.reach import local_paths, require_reachable
from kfp_rlhf.components.launch.settings import AUTO, LAUNCHER_IMAGE, POD_NAME_VARIABLE
from kfp_rlhf.components.launch.shapes import Image, matching
from kfp_rlhf.pipelines import wiring
from kfp_rlhf.pipelines.notify import NotifySettings
from kfp_rlhf.pipelines.recipe_file import read_recipe
from kfp_rlhf.trainer.config import KINDS, STAGES, RewardGateSettings, Settings
from kfp_rlhf.trainer.config.base import Uri, with_underscores
from kfp_rlhf.trainer.errors import InputError

Section = dict[str, Any]


class Head(Settings):
    """The keys of a recipe that are not sections."""

    name: Annotated[
        str, matching(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", "a name has up to 40 lower-case letters, digits and '-'")
    ]
    """The name of the pipeline and of its schedule. By default the file's."""
    model: Uri | None = None
    """The base model: a hub name (`NAME` or `NAME@REVISION`), a folder or an artifact."""


class ClusterSettings(LaunchSettings):
    """Where the stages run. All but the last two are also flags, and keys of a stage's own section."""

    launcher_image: Image = LAUNCHER_IMAGE
    """The image of the pipeline's own steps."""
    argo_initless: bool = False
    """Whether Argo's controller has `initlessPod` enabled, which gives its own containers other names."""


@dataclass(frozen=True)
class Recipe:
    name: str
    model: str | None
    data: dict[str, list[str]]  # The sources of each kind.
    steps: dict[str, wiring.Step]  # By name, each after the ones that it reads.
    settings: dict[str, Section]  # Of each stage and of the reward gate, without their inputs.
    cluster: Section  # Where the stages run, unless their own sections say otherwise.
    notify: Section

    @classmethod
    def load(cls, name_or_path: str, overrides: Sequence[str] = ()) -> Self:
        """Read a file or a built-in recipe, apply `KEY=VALUE` overrides, and check every setting."""
        where = f"Recipe {name_or_path}"
        values = read_recipe(name_or_path, overrides)
        head = Head.parse({key: values[key] for key in Head.model_fields if key in values}, where)
        if head.model in (wiring.PRODUCTION, *STAGES):
            raise InputError(
                f"{where}: `model` is the base model, which the first run needs. To go on from the model in "
                "production, give the first stage `model: production`."
            )
        left_out = {key for key, value in values.items() if value is False}
        sections = {key: dict(value) for key, value in values.items() if isinstance(value, dict)}
        if "data" in sections:
            if not any(sections["data"].values()):
                raise InputError(f"{where} needs data. Say where it is, as in: --set data.preferences=FILE")
            for kind in sorted(sections["data"].keys() & sections.get("prepare", {}).keys()):
                raise InputError(f"{where}: `{kind}` is given under both `data` and `prepare`. Keep the one in `data`.")
            sections["prepare"] = sections.get("prepare", {}) | sections["data"]

        given = {stage: _take_inputs(stage, sections[stage], where) for stage in STAGES if stage in sections}
        steps = wiring.connect(given, has_base=head.model is not None, left_out=left_out, where=where)
        if sections.get("reward_gate") and "reward_gate" not in steps:
            raise InputError(f"{where}: `reward_gate` sets limits, and no stage reads a reward model. Remove it.")
        sources = sections.get("prepare", {})
        data = {kind: _listed(sources.pop(kind, [])) for kind in KINDS} if "prepare" in steps else {}
        settings = {step.kind: sections.get(step.kind, {}) for step in steps.values() if step.kind != "promote"}
        if "evaluate" in steps and (label := settings.get("ppo", {}).get("reward_label")) is not None:
            same_judge = steps["evaluate"].inputs.get("judge") == steps["ppo"].inputs.get("reward_model")
            settings["evaluate"] = ({"judge_label": label} if same_judge else {}) | settings["evaluate"]
        recipe = cls(
            head.name, head.model, data, steps, settings, sections.get("cluster", {}), sections.get("notify", {})
        )
        recipe.check(where)
        return recipe

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "steps": {name: wiring.Step(**step) for name, step in values["steps"].items()}})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def check(self, where: str) -> None:
        ClusterSettings.parse(self.cluster, f"{where}, cluster")
        NotifySettings.parse(self.notify, f"{where}, notify")
        RewardGateSettings.parse(self.settings.get("reward_gate", {}), f"{where}, reward_gate")
        self.requests("unknown", where)

    def requests(self, root: str, where: str = "The recipe") -> dict[str, Request]:
        """What each stage would be asked. Inputs that other steps give stand as those steps' names."""
        requests = {}
        for name, step in self.steps.items():
            if step.kind in STAGES:
                inputs = {key: self.model if value == wiring.BASE else value for key, value in step.inputs.items()}
                values = self.section(step.kind) | (self.data if name == "prepare" else inputs) | {"output": root}
                requests[name] = Request.parse(step.kind, values, f"{where}, {step.kind}")
        return requests

    def descent(self, model: str) -> list[str]:
        """An input, the one that it is trained from, and so on back to one that no step makes."""
        return [model, *self.descent(self.steps[model].inputs["model"])] if model in self.steps else [model]

    def section(self, kind: str) -> Section:
        """A step's settings, over as much of `cluster` as it takes."""
        taken = all_settings(kind).model_fields if kind in STAGES else ()
        return {name: value for name, value in self.cluster.items() if name in taken} | self.settings[kind]

    def on(self, launcher: str | None) -> Self:
        """The recipe for a launcher: by default its own, or else `auto`. `local` drops what is for a cluster."""
        if launcher != "local":
            chosen = launcher or self.cluster.get("launcher", AUTO)
            return replace(self, cluster=self.cluster | {"launcher": chosen})
        placement = LaunchSettings.model_fields.keys() - {"nproc"}
        settings = {kind: {k: v for k, v in own.items() if k not in placement} for kind, own in self.settings.items()}
        return replace(self, settings=settings, cluster={"launcher": "local"})

    def overridden(self, settings: Mapping[str, Section], **changes: Any) -> Self:
        """The recipe with a run's parameters applied."""
        merged = dict(self.settings)
        for kind in merged.keys() & settings.keys():
            override = with_underscores(settings[kind], f"{kind}_settings")
            fixed = ("output", *STAGES[kind].artifact_inputs(), *KINDS) if kind in STAGES else ()
            for name in override.keys() & fixed:
                raise InputError(f"{kind}_settings cannot change {name}. Use the run's parameters, or the recipe.")
            merged[kind] = merged[kind] | override
        recipe = replace(self, settings=merged, **changes)
        recipe.check("The run's parameters")
        if POD_NAME_VARIABLE in os.environ:
            recipe.require_no_credentials(reader="the run's parameters")
        return recipe

    def require_remote(self, root: str | None) -> None:
        """Refuse what a cluster could not reach."""
        self.require_no_credentials(root)
        for request in self.on(None).requests(root or "s3://given/later").values():
            require_reachable(_without_step_names(request, self.steps))

    def local_paths(self, root: str | None) -> list[Path]:
        """Those of the root and the inputs that are not in a bucket or on the hub."""
        requests = self.requests(root or "s3://given/later").values()
        return [path for request in requests for path in local_paths(_without_step_names(request, self.steps))]

    def require_no_credentials(self, root: str | None = None, reader: str = "the compiled pipeline") -> None:
        """Compiled YAML is there for all to read. It holds the whole recipe, even a value that no stage uses."""
        if self.notify.get("webhook"):
            raise InputError(
                f"notify.webhook is an address that {reader} would show, and whoever has it can post there. Put it in "
                "a Secret under the key RLHF_WEBHOOK, and set notify.secret in its place."
            )
        # As they are parsed, since `env` and the patches may be given as text.
        cluster = ClusterSettings.parse(self.cluster, "cluster").model_dump(exclude_unset=True)
        require_no_credentials({"root": root, "model": self.model, "data": self.data, "cluster": cluster}, reader)
        for name, request in self.requests("s3://given/later").items():
            for settings in (request.settings, request.launch):
                require_no_credentials({name: settings.model_dump(exclude_unset=True)}, reader)


def _take_inputs(stage: str, section: Section, where: str) -> dict[str, str]:
    if "output" in section:
        raise InputError(f"{where}, {stage}: a recipe does not set `output`. Every stage writes under the run's root.")
    inputs = {name: section.pop(name) for name in STAGES[stage].artifact_inputs() if name in section}
    for name, value in inputs.items():
        if not isinstance(value, str | None):
            raise InputError(f"{where}, {stage}: '{name}' is {value!r}, but it should be one name or address.")
    return {name: value for name, value in inputs.items() if value is not None}


def _listed(sources: Any) -> Any:
    return [sources] if isinstance(sources, str) else sources or []


def _without_step_names(request: Request, steps: Mapping[str, wiring.Step]) -> Request:
    inputs = request.settings.model_dump(include=set(request.settings.artifact_inputs()))
    pending = {name: None for name, value in inputs.items() if value in (*steps, wiring.PRODUCTION)}
    return replace(request, settings=request.settings.model_copy(update=pending))
