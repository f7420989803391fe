"""Reading a recipe's YAML: built-in names, `--set` overrides, and relative paths."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kfp_rlhf.components.definitions import PROMOTE, PUBLISH, REWARD_GATE
from kfp_rlhf.components.release.publish.settings import DESTINATIONS
from kfp_rlhf.pipelines.recipe.sections import Head
from kfp_rlhf.pipelines.recipe.wiring import BASE, PRODUCTION
from kfp_rlhf.trainer.config import STAGES, Settings, Use, anchored, parse_yaml, read_yaml, with_underscores
from kfp_rlhf.trainer.config.files import anchored_model
from kfp_rlhf.trainer.config.stages.prepare import PrepareSettings
from kfp_rlhf.trainer.errors import InputError, suggest

BUILT_IN = Path(__file__).parent / "builtin"

STAGE_KEY = "stage"  # In a section, it names the stage that the section runs.
SECTION_NAME = r"[a-z](_?[a-z0-9]){0,19}"  # It goes into the names of KFP's parameters and of Argo's pods.
MOST_SECTIONS, MOST_ITEMS = 100, 1000

_WITHOUT_PATHS = dict.fromkeys((REWARD_GATE, PROMOTE, PUBLISH, "cluster", "notify", "tracking"), Settings)
_SECTIONS: dict[str, type[Settings]] = {"data": PrepareSettings, **STAGES, **_WITHOUT_PATHS}
_TAKEN = (*Head.model_fields, PRODUCTION, "start", "finish", "run", "exit", *_SECTIONS)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def read_recipe(name_or_path: str, overrides: Sequence[str]) -> dict[str, Any]:
    """The recipe's keys, with every path absolute, and every section a mapping, or False if it is left out.

    Each section that runs a stage names it under `stage`.
    """
    path = _find(name_or_path)
    layers = [(read_yaml(path), path.parent, f"Recipe {name_or_path}")]
    layers += [(_nested(override), Path.cwd(), _where(override)) for override in overrides]
    stages = {stage: stage for stage in STAGES}
    for layer, _, where in layers:
        stages |= _named_sections(layer, where)
    if len(stages) - len(STAGES) > MOST_SECTIONS:
        raise InputError(
            f"Recipe {name_or_path} has more than {MOST_SECTIONS} sections of its own, which is the limit."
        )
    sections = _SECTIONS | {name: STAGES[stage] for name, stage in stages.items()}

    values: dict[str, Any] = {"name": re.sub("[^a-z0-9]+", "-", path.stem.lower())[:40].strip("-") or "rlhf"}
    for layer, folder, where in layers:
        for key, value in layer.items():
            if key in sections and value is not False:
                section = _section(key, {} if value is None or value is True else value, where)
                _require_few(section, f"{where}, {key}")
                section = anchored(section, sections[key], folder, keep=(BASE, PRODUCTION, *stages))
                if key == PUBLISH:
                    section = _destinations(values.get(key) or {}, section, where)
                value = (values.get(key) or {}) | section | ({STAGE_KEY: stages[key]} if key in stages else {})
            elif key == BASE and isinstance(value, str):
                value = anchored_model(value, folder)
            elif key not in (known := (*Head.model_fields, *sections)):
                hint = f" A section of your own says which stage it runs, as in `{STAGE_KEY}: sft`."
                raise InputError(f"{where}: unknown key '{key}'. {suggest(key, known)}{hint * isinstance(value, dict)}")
            values[key] = value
    return values


def _named_sections(values: dict[str, Any], where: str) -> dict[str, str]:
    """The stage of each section that names one."""
    named = {key: value[STAGE_KEY] for key, value in values.items() if isinstance(value, dict) and STAGE_KEY in value}
    for key, stage in named.items():
        if not isinstance(stage, str) or stage not in STAGES:
            raise InputError(f"{where}, {key}: there is no stage '{stage}'. {suggest(str(stage), STAGES)}")
        if key != stage and key in _TAKEN:
            raise InputError(f"{where}: `{key}` has its own meaning in a recipe, so it cannot run {stage}. Rename it.")
        if not re.fullmatch(SECTION_NAME, key):
            raise InputError(
                f"{where}: '{key}' cannot name a section. Use up to 20 lower-case letters and digits, starting with a "
                "letter, and '_' between words."
            )
    return named


def _destinations(earlier: dict[str, Any], section: dict[str, Any], where: str) -> dict[str, Any]:
    """`publish` has sections of its own, which are blank, false and overridden as a recipe's are."""
    merged = dict(earlier)
    for key, value in section.items():
        name, dot, setting = key.partition(".")
        if name in DESTINATIONS and (dot or value is not False):
            given = {setting: value} if dot else {} if value is None or value is True else value
            value = (merged.get(name) or {}) | _section(f"{PUBLISH}.{name}", given, where)
        merged[name if name in DESTINATIONS else key] = value
    return merged


def _require_few(section: dict[str, Any], where: str) -> None:
    for name, value in section.items():
        if isinstance(value, list) and len(value) > MOST_ITEMS:
            raise InputError(
                f"{where}: {name} has {len(value):,} entries, and the limit is {MOST_ITEMS:,}. One folder, prefix or "
                "glob can stand for many files."
            )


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


def _section(key: str, section: object, where: str) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise InputError(f"{where}: `{key}` must hold settings, as `name: value`, or be false to leave it out.")
    section = with_underscores(section, f"{where}, {key}")
    if key == PROMOTE and section:
        raise InputError(f"{where}: `promote` is true or false. The limits of its gate are settings of `evaluate`.")
    if key == "data":
        kinds = PrepareSettings.marked(Use.SOURCES)
        if name := min(section.keys() - kinds, default=None):
            raise InputError(f"{where}, data: unknown kind '{name}'. {suggest(name, kinds)}")
    return section
