"""MLflow's client, which is an extra and slow to import."""

import os
from importlib.util import find_spec
from typing import Any

from kfp_rlhf.components.bearer import as_token
from kfp_rlhf.trainer.errors import InputError

_TOKEN_VARIABLE = "MLFLOW_TRACKING_TOKEN"
# MLflow's own seven retries would hold a step for four minutes, and a later try makes good what this one misses.
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def require_mlflow(setting: str) -> None:
    if find_spec("mlflow") is None:
        raise InputError(
            f"{setting} needs MLflow's client, which is not installed: pip install 'mlflow-skinny>=3.19,<4'"
        )


def connect(url: str) -> Any:
    """The client reads its credentials from MLflow's own variables."""
    require_mlflow(url)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if token := os.environ.get(_TOKEN_VARIABLE):
        os.environ[_TOKEN_VARIABLE] = as_token(token, _TOKEN_VARIABLE)
    from mlflow import MlflowClient

    return MlflowClient(tracking_uri=url, registry_uri=url)
