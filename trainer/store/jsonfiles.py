"""JSON and JSON Lines, as artifacts hold them."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON, in which a figure that is not finite is null."""

    def finite(item: object) -> object:
        if isinstance(item, Mapping):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def to_json_lines(rows: Iterable[object]) -> bytes:
    return "".join(to_json(row) + "\n" for row in rows).encode()


def from_json_lines(content: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in content.splitlines()]
