"""Reading a recipe's YAML: built-in names, `--set` overrides, and relative paths."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kfp_rlhf.pipelines.wiring import BASE, PRODUCTION
from kfp_rlhf.trainer.config import STAGES, PrepareSettings, Settings, Use
from kfp_rlhf.trainer.config.base import with_underscores
from kfp_rlhf.trainer.config.files import parse_yaml, read_yaml
from kfp_rlhf.trainer.config.paths import anchored, anchored_model
from kfp_rlhf.trainer.errors import InputError, suggest

BUILT_IN = Path(__file__).parent / "recipes"

_SECTIONS: dict[str, type[Settings]] = {"data": PrepareSettings, **STAGES}
_SECTIONS |= dict.fromkeys(("reward_gate", "promote", "cluster", "notify"), Settings)  # They hold no paths.
_KEYS = ("name", BASE, *_SECTIONS)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def read_recipe(name_or_path: str, overrides: Sequence[str]) -> dict[str, Any]:
    """The recipe's keys, with every path absolute, and every section a mapping, or False if it is left out."""
    path = _find(name_or_path)
    name = re.sub("[^a-z0-9]+", "-", path.stem.lower())[:40].strip("-") or "rlhf"
    values: dict[str, Any] = {"name": name} | _normalised(read_yaml(path), path.parent, f"Recipe {name_or_path}")
    for override in overrides:
        for key, value in _normalised(_nested(override), Path.cwd(), _where(override)).items():
            values[key] = (values.get(key) or {}) | value if isinstance(value, dict) and key in _SECTIONS else value
    return values


def _find(name_or_path: str) -> Path:
    if Path(name_or_path).is_file():
        return Path(name_or_path).absolute()
    if name_or_path in built_in_names():
        return BUILT_IN / f"{name_or_path}.yaml"
    raise InputError(
        f"'{name_or_path}' is neither a file nor a built-in recipe. {suggest(name_or_path, built_in_names())}"
    )


def _where(override: str) -> str:
    """Without the value, which may be a secret."""
    return f"--set {re.split('[=: ]', override)[0]}"


def _nested(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not text:
        raise InputError(f"{_where(override)}: expected KEY=VALUE, as in sft.lr=1e-5.")
    # Only lists, mappings, switches and null are read as YAML. Other text stays as typed, `#` and `: ` included.
    is_yaml = text.startswith(("[", "{")) or text.lower() in ("true", "false", "null")
    value = parse_yaml(text, _where(override)) if is_yaml else text
    section, dot, setting = key.partition(".")
    return {section: {setting: value} if dot else value}


def _normalised(values: dict[str, Any], folder: Path, where: str) -> dict[str, Any]:
    result = {}
    for key, value in values.items():
        if key not in _KEYS:
            raise InputError(f"{where}: unknown key '{key}'. {suggest(key, _KEYS)}")
        if key in _SECTIONS and value is not False:
            value = _section(key, {} if value is None or value is True else value, folder, where)
        elif key == BASE and isinstance(value, str):
            value = anchored_model(value, folder)
        result[key] = value
    return result


def _section(key: str, section: object, folder: Path, where: str) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise InputError(f"{where}: `{key}` must hold settings, as `name: value`, or be false to leave it out.")
    section = with_underscores(section, f"{where}, {key}")
    if key == "promote" and section:
        raise InputError(f"{where}: `promote` is true or false. The limits of its gate are settings of `evaluate`.")
    if key == "data":
        kinds = PrepareSettings.marked(Use.SOURCES)
        for name in section.keys() - kinds:
            raise InputError(f"{where}, data: unknown kind '{name}'. {suggest(name, kinds)}")
    return anchored(section, _SECTIONS[key], folder, keep=(BASE, PRODUCTION, *STAGES))
