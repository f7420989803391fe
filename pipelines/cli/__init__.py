"""The `rlhf` command. Progress goes to standard error, and results to standard output."""

import functools
import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from cyclopts import App, CycloptsError, Group, Parameter, UnknownOptionError

from kfp_rlhf.pipelines.cli import bench, init, inspection, kubeflow, models, recipes, registry, schedule, stages
from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.config.colossalai import what_replaces
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.masking import masked


@functools.cache  # The `schedule` commands can belong to only one.
def build_app() -> App:
    app = App(
        name="rlhf",
        help="Align a language model on your own feedback, on this machine or on Kubeflow.",
        version=lambda: metadata.version("kfp-rlhf"),
        help_format="plaintext",
        default_parameter=Parameter(negative_iterable=(), negative_none=(), json_list=False),
        result_action="return_value",
    )
    groups: dict[str, dict[str, Any]] = {
        "Recipes": {"init": init.init, "run": recipes.run, "check": recipes.check, "compile": recipes.compile_},
        "Kubeflow and Argo": {"upload": kubeflow.upload, "submit": kubeflow.submit, "schedule": schedule.app},
        "Stages": {stage: stages.command(stage) for stage in STAGES},
        "Production": {
            command.__name__: command
            for command in (registry.promote, registry.rollback, registry.history, registry.lineage, registry.gc)
        },
        "Using a model": {"generate": models.generate, "score": models.score, "inspect": inspection.inspect},
        "This machine": {"bench": bench.bench},
    }
    for title, commands in groups.items():
        group = Group.create_ordered(title)
        for place, (name, command) in enumerate(commands.items()):
            app.command(command, name=name)
            app[name].group, app[name].sort_key = group, place
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 when done, with 2 when the user's input is wrong, and with 1 for anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text must not fail in a locale that cannot spell it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(sys.argv[1:] if arguments is None else list(arguments), exit_on_error=False, print_error=False)
    except (CycloptsError, RlhfError) as error:
        print(masked(f"Error: {_explained(error)}"), file=sys.stderr)
        return error.exit_code if isinstance(error, RlhfError) else InputError.exit_code
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return 130
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, UnknownOptionError):
        option = error.token.keyword or error.token.value
        if option.startswith("--") and (advice := what_replaces(option)):
            return f"Unknown option: {option}. {advice}"
    return str(error)
