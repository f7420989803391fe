"""`rlhf schedule` and its subcommands."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from kfp_rlhf.pipelines.backends import kubeflow
from kfp_rlhf.pipelines.backends.cron import Cron
from kfp_rlhf.pipelines.backends.schedules import Schedule, Schedules
from kfp_rlhf.pipelines.cli import results
from kfp_rlhf.pipelines.cli.flags import Json
from kfp_rlhf.pipelines.cli.kubeflow import NO_FLAGS, Connection, Experiment, Root, ServiceAccount, load_for_cluster
from kfp_rlhf.pipelines.cli.recipes import Overrides, RecipeName
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import locate

schedule = App(name="schedule")

Name = Annotated[str, Parameter(help="The schedule's name, which is its recipe's.")]


@schedule.default
def apply(
    recipe: RecipeName,
    /,
    *,
    cron: Annotated[str, Parameter(help='When to run, in UTC: five fields such as "0 3 * * 1", or @weekly.')],
    root: Root,
    overrides: Overrides = None,
    experiment: Experiment = None,
    service_account: ServiceAccount = None,
    target: Annotated[Literal["kfp", "argo"], Parameter(help="A recurring run, or a CronWorkflow in a file.")] = "kfp",
    output: Annotated[
        Path | None,
        Parameter(help="The YAML file to write for --target argo, or - to print it.", allow_leading_hyphen=True),
    ] = None,
    connection: Connection = NO_FLAGS,
    as_json: Json = False,
) -> None:
    """Create or update a recipe's schedule."""
    when = Cron.parse(cron)
    if (target == "argo") != (output is not None):
        raise InputError("--target argo and --output FILE go together. Give both, or neither for Kubeflow Pipelines.")
    if output and (experiment or connection.namespace or service_account):
        raise InputError("--experiment, --namespace and --service-account are for --target kfp. Leave them out.")
    loaded = load_for_cluster(recipe, overrides, root)
    if output:
        from kfp_rlhf.pipelines.backends.argo import cron_workflow

        text = cron_workflow(loaded, locate(root).uri, when.fields)
        if str(output) == "-":
            print(text, end="")
            return
        results.write_output(output, text)
        result = {"name": loaded.name, "cron": when.fields, "next": _times(when), "output": str(output)}
        _print(result, f"Wrote {output}", as_json)
    else:
        schedules = Schedules(connection.open())
        version = kubeflow.upload(schedules.server, loaded, locate(root).uri)
        fields = kubeflow.run_fields(schedules.server, version, experiment, service_account)
        applied, change = schedules.apply(loaded.name, when, fields)
        result = _described(schedules, applied) | {"change": change, "version": version.version}
        _print(result, f"Schedule {loaded.name} {change}: {result['url']}", as_json)


@schedule.command(name="list")
def list_(*, connection: Connection = NO_FLAGS, as_json: Json = False) -> None:
    """List the schedules that this command made."""
    schedules = Schedules(connection.open())
    rows = [_described(schedules, found) for found in sorted(schedules.all(), key=lambda each: each.name)]
    table = [("NAME", "CRON", "NEXT")]
    table += [(row["name"], row["cron"], "paused" if row["paused"] else row["next"][0]) for row in rows]
    name_width, cron_width = (max(len(line[column]) for line in table) for column in (0, 1))
    lines = (f"{name:<{name_width}}  {cron:<{cron_width}}  {due}" for name, cron, due in table)
    results.print_result(rows, "\n".join(lines), as_json)


@schedule.command
def pause(name: Name, /, *, connection: Connection = NO_FLAGS, as_json: Json = False) -> None:
    """Start no more runs until the schedule is resumed. A run in progress goes on."""
    schedules = Schedules(connection.open())
    result = _described(schedules, schedules.pause(name))
    _print(result, f"Schedule {name}: {result['url']}", as_json)


@schedule.command
def resume(name: Name, /, *, connection: Connection = NO_FLAGS, as_json: Json = False) -> None:
    """Let a paused schedule start runs again, from its next time on."""
    schedules = Schedules(connection.open())
    result = _described(schedules, schedules.resume(name))
    _print(result, f"Schedule {name} resumed: {result['url']}", as_json)


@schedule.command
def delete(name: Name, /, *, connection: Connection = NO_FLAGS, as_json: Json = False) -> None:
    """Delete a schedule. Its pipeline and its runs stay."""
    Schedules(connection.open()).delete(name)
    _print({"name": name, "change": "deleted"}, f"Schedule {name} deleted.", as_json)


def _described(schedules: Schedules, schedule: Schedule) -> dict[str, Any]:
    return {
        "name": schedule.name,
        "id": schedule.id,
        "cron": schedule.cron.fields,
        "paused": not schedule.enabled,
        "next": _times(schedule.cron) if schedule.enabled else [],
        "url": schedules.server.link(f"recurringrun/details/{schedule.id}"),
    }


def _times(cron: Cron) -> list[str]:
    return [f"{time:%Y-%m-%dT%H:%M:%SZ}" for time in cron.next_times()]


def _print(result: dict[str, Any], text: str, as_json: bool) -> None:
    if result.get("paused"):
        text += f"\nIt is paused. To start it again: rlhf schedule resume {result['name']}"
    elif "next" in result:
        text += "\n  ".join(["\nNext runs, in UTC:", *result["next"]])
    results.print_result(result, text, as_json)
