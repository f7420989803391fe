"""JSON and JSON Lines, as artifacts hold them."""

import json
from collections.abc import Iterable
from typing import Any


def to_json(value: object, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(json.loads(json.dumps(value, default=dict), parse_constant=lambda _: None), indent=indent)


def to_json_lines(rows: Iterable[object]) -> bytes:
    return "".join(to_json(row) + "\n" for row in rows).encode()


def from_json_lines(content: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in content.splitlines()]
