"""A recipe on a Kubeflow Pipelines server: its versions and its runs."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from kfp_rlhf.pipelines.backends.kfp_api import ConflictError, KfpObject, KfpServer, NotFoundError, UnavailableError
from kfp_rlhf.pipelines.backends.kfp_pipeline import compile_pipeline
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store.scratch import scratch_folder

FINAL_STATES = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
POLL_SECONDS = 5.0
OUTAGE_SECONDS = 600.0
_RACE_PAUSES = (0.0, 0.2, 1.0, 3.0)


@dataclass(frozen=True)
class PipelineVersion:
    pipeline: str
    pipeline_id: str
    version: str
    version_id: str
    created: bool
    url: str


def upload(server: KfpServer, recipe: Recipe, root: str | None) -> PipelineVersion:
    """The pipeline's version for this recipe and root, made unless the server has it."""
    path = scratch_folder() / "pipeline.yaml"
    compile_pipeline(recipe, path, root)
    name = f"{recipe.name}-{hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
    pipeline_id, client = _pipeline_id(server, recipe.name), server.client

    def find() -> KfpObject | None:
        method = client.pipelines.pipeline_service_list_pipeline_versions
        return next(server.find(method, "pipeline_versions", {"name": name}, pipeline_id=pipeline_id), None)

    def create() -> KfpObject:
        return server.call(
            client.pipeline_uploads.upload_pipeline_version, str(path), name=name, pipelineid=pipeline_id
        )

    version, created = _find_or_create(find, create)
    version_id = version["pipeline_version_id"]
    url = server.link(f"pipelines/details/{pipeline_id}/version/{version_id}")
    return PipelineVersion(recipe.name, pipeline_id, name, version_id, created, url)


def run_fields(
    server: KfpServer, version: PipelineVersion, experiment: str | None, service_account: str | None
) -> KfpObject:
    """What a run and a recurring run both say. They need no parameters: the version's defaults are the recipe."""
    return {
        "experiment_id": _experiment_id(server, experiment or version.pipeline),
        "pipeline_version_reference": {"pipeline_id": version.pipeline_id, "pipeline_version_id": version.version_id},
        # From 2.18, KFP refuses any account but its own unless its administrator has allowed that one.
        **({"service_account": service_account} if service_account else {}),
    }


def start(server: KfpServer, name: str, fields: KfpObject) -> KfpObject:
    run = fields | {"display_name": f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}", "runtime_config": {}}
    return server.call(server.client.runs.run_service_create_run, run)


def run_link(server: KfpServer, run: KfpObject) -> str:
    return server.link(f"runs/details/{run['run_id']}")


def wait(server: KfpServer, run: KfpObject, timeout: float | None) -> KfpObject:
    """Follow a run to its end, or for `timeout` seconds, and return it as last seen."""
    answered_at = time.monotonic()
    deadline = answered_at + (timeout or float("inf"))
    shown = None
    while run.get("state") not in FINAL_STATES and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(POLL_SECONDS, left))
        try:
            run = server.call(server.client.runs.run_service_get_run, run["run_id"])
            answered_at, news = time.monotonic(), f"The run's state is {run.get('state', 'PENDING')}."
        except UnavailableError as error:
            if time.monotonic() - answered_at > OUTAGE_SECONDS:
                raise
            news = f"{error} Still waiting."
        if news != shown:
            log.info(shown := news)
    return run


def last_step_failed(run: KfpObject) -> bool:
    """KFP gives a run the state that it had before its exit handler, whose task Argo names NAME.onExit."""
    tasks = run.get("run_details", {}).get("task_details", [])
    return any(task.get("display_name", "").endswith(".onExit") and task.get("state") == "FAILED" for task in tasks)


def _pipeline_id(server: KfpServer, name: str) -> str:
    pipelines = server.client.pipelines

    def find() -> KfpObject | None:
        with contextlib.suppress(NotFoundError):
            return server.call(pipelines.pipeline_service_get_pipeline_by_name, name, namespace=server.namespace)
        return None

    def create() -> KfpObject:
        # Made empty: uploading a new pipeline would name its first version after it, and not by its content.
        return server.call(pipelines.pipeline_service_create_pipeline, {"name": name} | _named(server, name))

    return str(_find_or_create(find, create)[0]["pipeline_id"])


def _experiment_id(server: KfpServer, name: str) -> str:
    experiments = server.client.experiments

    def find() -> KfpObject | None:
        method = experiments.experiment_service_list_experiments
        return next(server.find(method, "experiments", {"display_name": name}, namespace=server.namespace), None)

    def create() -> KfpObject:
        return server.call(experiments.experiment_service_create_experiment, _named(server, name))

    return str(_find_or_create(find, create)[0]["experiment_id"])


def _named(server: KfpServer, name: str) -> KfpObject:
    return {"display_name": name} | ({"namespace": server.namespace} if server.namespace else {})


def _find_or_create(find: Callable[[], KfpObject | None], create: Callable[[], KfpObject]) -> tuple[KfpObject, bool]:
    """Names are unique, so one of several racers wins. The others may see its record only a moment later."""
    pauses = iter(_RACE_PAUSES)
    while not (found := find()):
        try:
            return create(), True
        except ConflictError:
            if (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)
    return found, False
