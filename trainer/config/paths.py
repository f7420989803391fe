"""A relative path in a file of settings starts at that file's folder."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kfp_rlhf.trainer.config import templates
from kfp_rlhf.trainer.config.base import Settings, Use
from kfp_rlhf.trainer.config.uris import scheme


def anchored(
    values: Mapping[str, Any], settings: type[Settings], folder: Path, keep: Collection[str] = ()
) -> dict[str, Any]:
    """`values`, with the paths among them made absolute. The words in `keep` are not paths."""

    def anchor(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(name, item) for item in value]
        if not isinstance(value, str) or (value in keep and name in settings.marked(Use.MODEL, Use.DATA)):
            return value
        if name in settings.marked(Use.MODEL):
            return anchored_model(value, folder)
        is_template_file = name in settings.marked(Use.TEMPLATE) and value not in templates.NAMED
        is_path = is_template_file or name in ("output", *settings.marked(Use.DATA, Use.SOURCES))
        return _anchored_path(value, folder) if is_path else value

    return {name: anchor(name, value) for name, value in values.items()}


def anchored_model(value: str, folder: Path) -> str:
    """`org/name` is a model on the hub, unless there is such a folder."""
    is_path = value.startswith((".", "~")) or ".py:" in value or (folder / value).exists()
    return _anchored_path(value, folder) if is_path else value


def _anchored_path(value: str, folder: Path) -> str:
    return value if scheme(value) or not value.strip() else os.path.normpath(folder / Path(value).expanduser())
