"""What a run would do, step by step: reuse or work, and why, and that work's size, memory and time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kfp_rlhf.components.definitions import SELECT
from kfp_rlhf.components.launch import Request
from kfp_rlhf.components.selection import best_of
from kfp_rlhf.components.steps import hardware_of
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.recipe.wiring import BASE, PRODUCTION
from kfp_rlhf.pipelines.report.comparison import changes
from kfp_rlhf.pipelines.run.memory import memory_warning, origins, peak_memory, size
from kfp_rlhf.pipelines.run.past_work import PastWork
from kfp_rlhf.pipelines.run.preflight import Found
from kfp_rlhf.pipelines.run.rehearsal import Lengths
from kfp_rlhf.pipelines.run.repeats import repeated_run
from kfp_rlhf.trainer.config import ArtifactType, StageSettings, Use
from kfp_rlhf.trainer.data import RawData, Source
from kfp_rlhf.trainer.data.records import Split
from kfp_rlhf.trainer.errors import prefixed
from kfp_rlhf.trainer.log import duration, quiet
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.runtime.workload import Workload, workload_of
from kfp_rlhf.trainer.stages import execute
from kfp_rlhf.trainer.store import Artifact, Registry, locate, scratch_folder

_MOST_BYTES_PREPARED = 50e6  # A check should be quick. Larger data is left to the run.
_CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Forecast:
    step: str
    reused: bool
    why: str | None = None
    steps: int | None = None
    tokens: int | None = None
    memory: int | None = None  # The peak bytes of one process, on its GPU if it has one.
    seconds: int | None = None

    def __str__(self) -> str:
        figures = [
            self.steps and f"{self.steps:,} step{'s' * (self.steps > 1)}",
            self.tokens and f"{self.tokens:,} tokens",
            self.memory and f"{size(self.memory)} in each process with activations",
            self.seconds and duration(self.seconds),
        ]
        cost = ", ".join(str(each) for each in figures if each)
        said = "would be reused." if self.reused else f"would run: {self.why}."
        return f"{self.step} {said}" + f" About {cost}." * bool(cost)


def forecast(recipe: Recipe, root: str, found: Found, lengths: dict[str, Lengths]) -> Iterator[Forecast | str]:
    location, requests = locate(root), recipe.requests(root)
    if earlier := repeated_run(recipe, location, found):
        yield f"The run would be `unchanged`: every step would give what it gave in run {earlier.run}."
        yield from (Forecast(name, reused=True) for name in requests)
        return
    planner, forecasts = _Planner(recipe, root, found), []
    for name, step in recipe.steps.items():
        if step.component == SELECT and planner.known.keys() >= set(step.inputs.values()):
            best = best_of([Artifact.open(planner.known[each]) for each in step.inputs.values()])
            planner.known[name] = best.input("model").uri
        elif name in requests:
            forecasts.append(each := planner.forecast(name, requests[name], lengths.get(name)))
            yield each
            yield from memory_warning(name, each.memory, requests[name])
    if unknown := [each.step for each in forecasts if not each.reused and each.seconds is None]:
        yield f"No time is known for {', '.join(unknown)}. That takes an earlier run of the kind on the same hardware."
    elif total := sum(each.seconds or 0 for each in forecasts):
        yield f"One after another, the steps would take about {duration(total)}."


class _Planner:
    """Plans each step as the step itself would, as far as its inputs exist."""

    def __init__(self, recipe: Recipe, root: str, found: Found) -> None:
        self.recipe, self.found, models = recipe, found, dict(found.models)
        self.past, self.production = PastWork(locate(root), recipe.model), Registry(locate(root)).production
        base = found.pins.get(recipe.model or "", recipe.model or "")
        self.known = found.pins | {BASE: base, PRODUCTION: self.production.artifact if self.production else base}
        if self.production and any(PRODUCTION in step.inputs.values() for step in recipe.steps.values()):
            models[PRODUCTION] = found.finder.model(self.production.artifact, PRODUCTION)  # It may be a mixture by now.
        self.origin = origins(recipe, root, models)

    def forecast(self, name: str, request: Request, lengths: Lengths | None) -> Forecast:
        inputs = dict(self.recipe.steps[name].inputs)
        if self.production and self.recipe.promotes and request.settings.makes is ArtifactType.EVALUATION:
            inputs["base"] = BASE
        settings = request.settings.with_addresses({key: self.known.get(x, x) for key, x in inputs.items()})
        waiting = [each for each in dict.fromkeys(inputs.values()) if each in self.recipe.steps.keys() - self.known]
        if waiting:
            why = f"it reads {' and '.join(waiting)}, which may give something new"
        elif artifact := Artifact.find((job := Job.of(settings, self.found.finder, under_root=True)).output.location):
            self.known[name] = artifact.uri
            return Forecast(name, reused=True)
        else:
            why = self._why(name, job)
            if settings.makes is ArtifactType.DATA and _is_small([x for each in job.sources.values() for x in each]):
                self.known[name] = self._prepared(name, settings)
        work = self._workload(settings, lengths)
        seconds = self.past.seconds(name, settings, work, hardware_of(request.launch))
        result = Forecast(name, reused=False, why=why, seconds=math.ceil(seconds) if seconds else None)
        if work is None:
            return result
        memory = peak_memory(request, self.origin, work)
        return replace(result, steps=work.steps, tokens=work.tokens, memory=memory)

    def _why(self, name: str, job: Job[StageSettings]) -> str:
        if checkpoint := next(job.output.checkpoints(), None):
            return f"it is unfinished, and resumes after step {int(checkpoint.uri.rpartition('-')[2])}"
        if not (earlier := self.past.last_output(name, job.settings.stage)):
            return "the root has no earlier output of it"
        unfingerprinted = job.settings.marked(Use.PLACEMENT, Use.LIMIT)
        said = [
            f"{each.name} has other content" if each.kind == "input" else f"{each.name} was {each.a}"
            for each in changes(name, earlier.manifest, job.output.manifest)
            if each.name not in unfingerprinted
        ]
        more = [f"and {len(said) - _CHANGES_SHOWN} more"] * (len(said) > _CHANGES_SHOWN)
        return ", ".join(said[:_CHANGES_SHOWN] + more) or "its last output is of another release"

    def _prepared(self, name: str, settings: StageSettings) -> str:
        """Later steps are fingerprinted by the rows that they read, so new data need not change them all."""
        job = Job.of(settings.model_copy(update={"output": str(scratch_folder())}), self.found.finder)
        with prefixed(f"{name}:"), quiet():
            execute(job)
        return job.output.location.uri

    def _workload(self, settings: StageSettings, lengths: Lengths | None) -> Workload | None:
        if lengths is None:
            return None
        uri, rows = settings.addresses()["data"], None
        if uri not in self.recipe.steps:
            data = self.found.finder.data(uri, settings.kinds(), dict(settings)["heldout_fraction"])
            if isinstance(data, RawData) and not _is_small([data.source]):
                return workload_of(settings, None, lengths.mean, lengths.longest)
            whole = isinstance(data, RawData) and not dict(settings)["heldout_fraction"]
            split: Split = "train" if settings.roles() or whole else "heldout"
            with quiet():
                rows = data.count(settings.kinds()[0], split) * lengths.samples_a_row
        return workload_of(settings, rows, lengths.mean, lengths.longest)


def _is_small(sources: list[Source]) -> bool:
    """Data on the hub would have to be downloaded for its size."""
    is_here = all(source.content.startswith("sha256:") for source in sources)
    return is_here and sum(path.stat().st_size for x in sources for _, path in x.files()) <= _MOST_BYTES_PREPARED
