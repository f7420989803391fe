"""What a component does once its container runs."""

import json
import sys
from typing import Any

from kfp.dsl import Metrics

from kfp_rlhf.components.launch import Request, launch
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.report import emit


def run_step(stage: str, root: str, settings: str, metrics: Metrics, **inputs: str | list[str]) -> str:
    try:
        given = {name: _as_typed(value) for name, value in {**inputs, "output": root}.items() if value}
        values = _parse(_as_typed(settings), stage) | given
        artifact, reused = launch(Request.parse(stage, values, where=stage), under_root=True)
    except RlhfError as error:
        emit({"event": "failed", "stage": stage, "exit_code": error.exit_code, "message": str(error)})
        sys.exit(error.exit_code)
    for name, value in artifact.metrics.items():
        if isinstance(value, int | float):
            metrics.log_metric(name, float(value))
    emit({"event": "finished", "stage": stage, "uri": artifact.uri, "reused": reused})
    return artifact.uri


def _parse(settings: str, stage: str) -> dict[str, Any]:
    try:
        values = json.loads(settings or "{}")
    except ValueError as error:
        raise InputError(f"The settings of {stage} are not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise InputError(f"The settings of {stage} must be a JSON object.")
    return values


def _as_typed(value: Any) -> Any:
    """KFP's local runner replaces `python3` with the interpreter's path, in parameters too. This undoes it."""
    return [_as_typed(item) for item in value] if isinstance(value, list) else value.replace(sys.executable, "python3")
