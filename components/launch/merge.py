"""Applies a user's patch to a manifest."""

from typing import Any


def merged(base: Any, patch: Any) -> Any:
    """Mappings merge by key, lists of named things by name, and null removes a key. Anything else is replaced."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        changed = base | {key: merged(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in changed.items() if value is not None}
    if _is_named(base) and _is_named(patch):
        by_name = [{item["name"]: item for item in items} for items in (base, patch)]
        return list(merged(*by_name).values())
    return patch


def _is_named(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(each, dict) and "name" in each for each in value)
