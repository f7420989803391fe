"""A recipe on a Kubeflow Pipelines server: its versions and its runs."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from kfp_rlhf.pipelines.backends.kfp_api import ConflictError, KfpObject, KfpServer, NotFoundError, UnavailableError
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store import scratch_folder

FINAL_STATES = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
POLL_SECONDS = 5.0
OUTAGE_SECONDS = 600.0
_POLLS_FOR_TASKS = 12


@dataclass(frozen=True)
class PipelineVersion:
    pipeline: str
    pipeline_id: str
    version: str
    version_id: str
    created: bool
    url: str


def upload(server: KfpServer, recipe: Recipe, root: str | None) -> PipelineVersion:
    """Upload the recipe as a version of its pipeline, unless the server has that version already."""
    from kfp_rlhf.pipelines.backends.kfp_pipeline import compile_pipeline  # KFP's SDK is slow to import.

    path = scratch_folder() / "pipeline.yaml"
    compile_pipeline(recipe, path, root)
    name = f"{recipe.name}-{hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
    pipeline_id = _pipeline_id(server, recipe.name)
    query, files = {"name": name, "pipelineid": pipeline_id}, {"uploadfile": (path.name, path.read_bytes())}
    version, created = _find_or_create(
        lambda: next(server.find(f"pipelines/{pipeline_id}/versions", "pipeline_versions", {"name": name})),
        lambda: server.call("POST", "pipelines/upload_version", params=query, files=files),
    )
    version_id = version["pipeline_version_id"]
    url = server.link(f"pipelines/details/{pipeline_id}/version/{version_id}")
    return PipelineVersion(recipe.name, pipeline_id, name, version_id, created, url)


def run_fields(
    server: KfpServer, version: PipelineVersion, experiment: str | None, service_account: str | None
) -> KfpObject:
    """The fields that runs and recurring runs share. They need no parameters: the version's defaults are the recipe."""
    return {
        "experiment_id": _experiment_id(server, experiment or version.pipeline),
        "pipeline_version_reference": {"pipeline_id": version.pipeline_id, "pipeline_version_id": version.version_id},
        # From 2.18, KFP refuses any account but its own unless its administrator has allowed that one.
        **({"service_account": service_account} if service_account else {}),
    }


def start(server: KfpServer, name: str, fields: KfpObject) -> KfpObject:
    run = fields | {"display_name": f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}", "runtime_config": {}}
    return server.call("POST", "runs", json=run)


def run_link(server: KfpServer, run: KfpObject) -> str:
    return server.link(f"runs/details/{run['run_id']}")


def wait(server: KfpServer, run: KfpObject, timeout: float | None) -> KfpObject:
    """Follow a run to its end, or for `timeout` seconds, and return it as last seen."""
    answered_at = time.monotonic()
    deadline = answered_at + (timeout or float("inf"))
    shown, late_polls = None, 0
    while not _has_ended(run, late_polls) and (left := deadline - time.monotonic()) > 0:
        late_polls += run.get("state") in FINAL_STATES
        time.sleep(min(POLL_SECONDS, left))
        try:
            run = server.call("GET", f"runs/{run['run_id']}")
            answered_at, news = time.monotonic(), f"The run's state is {run.get('state', 'PENDING')}."
        except UnavailableError as error:
            if time.monotonic() - answered_at > OUTAGE_SECONDS:
                raise
            news = f"{error} Still waiting."
        if news != shown:
            log.info(shown := news)
    return run


def last_step_failed(run: KfpObject) -> bool:
    """KFP gives a run the state that it had before its exit handler."""
    return "FAILED" in _last_step_states(run)


def _has_ended(run: KfpObject, late_polls: int) -> bool:
    """KFP stores a run's state first, and its tasks' states after that. So a success waits a little for those."""
    if run.get("state") == "SUCCEEDED":
        return late_polls >= _POLLS_FOR_TASKS or _last_step_states(run) <= set(FINAL_STATES)
    return run.get("state") in FINAL_STATES


def _last_step_states(run: KfpObject) -> set[str]:
    """Argo names the exit handler's task NAME.onExit."""
    tasks = run.get("run_details", {}).get("task_details", [])
    return {task.get("state", "PENDING") for task in tasks if task.get("display_name", "").endswith(".onExit")}


def _pipeline_id(server: KfpServer, name: str) -> str:
    pipeline, _ = _find_or_create(
        lambda: server.call("GET", f"pipelines/names/{name}", params={"namespace": server.namespace}),
        # It is created empty: uploading a new pipeline would name its first version after it, and not by its content.
        lambda: server.call("POST", "pipelines", json={"name": name} | _named(server, name)),
    )
    return str(pipeline["pipeline_id"])


def _experiment_id(server: KfpServer, name: str) -> str:
    experiment, _ = _find_or_create(
        lambda: next(server.find("experiments", "experiments", {"display_name": name}, namespace=server.namespace)),
        lambda: server.call("POST", "experiments", json=_named(server, name)),
    )
    return str(experiment["experiment_id"])


def _named(server: KfpServer, name: str) -> KfpObject:
    return {"display_name": name} | ({"namespace": server.namespace} if server.namespace else {})


# Names are unique, so one of several racing commands wins. The others may see its record only a moment later.
@retry(retry=retry_if_exception_type(ConflictError), wait=wait_fixed(1), stop=stop_after_attempt(5), reraise=True)
def _find_or_create(find: Callable[[], KfpObject], create: Callable[[], KfpObject]) -> tuple[KfpObject, bool]:
    """Returns the resource, and whether it was created."""
    try:
        return find(), False
    except (NotFoundError, StopIteration):
        return create(), True
