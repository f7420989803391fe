"""The shapes in which data comes. A dialect is a set of columns: those of a prompt, and those of a form of replies."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kfp_rlhf.trainer.config import columns
from kfp_rlhf.trainer.config.columns import column_name
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.records import Fields, Unusable
from kfp_rlhf.trainer.data.shapes.replies import Form, forms_of
from kfp_rlhf.trainer.data.shapes.values import is_filled, listed

RICHNESS = ("prompts", "instructions", "preferences")  # Each kind can be read as any kind before it.
_WRAPPERS = ("data", "rows", "records", "examples")
_FAMILIES = {
    ("preferred_output",): "OpenAI",
    ("conversations",): "ShareGPT",
    ("score_chosen", "score_rejected"): "UltraFeedback",
    ("instruction", "context", "response"): "Dolly",
    ("instruction", "output"): "Alpaca",
    ("context", "chosen"): "ColossalChat",
}


class Dialect(NamedTuple):
    name: str
    forms: tuple[Form, ...]  # More than one must agree. With none, any reply is the end of the row's messages.
    grade: str | None  # The column that says how good the row's one reply is.
    blank: frozenset[str]
    unread: tuple[str, ...]
    has_lead: bool  # Whether it has a column for a prompt, which may be blank.


def unwrapped(row: Fields) -> Iterator[tuple[Fields, str]]:
    """The plain rows inside a row, each with a note on how it was taken out."""
    rows, size = _unwrapped(row), 0
    yield next(rows)
    for plain in rows:
        size += limits.size_of(plain[0])  # Each instance repeats the rest of the row.
        limits.check_expanded(size, "instances")
        yield plain


def _unwrapped(row: Fields) -> Iterator[tuple[Fields, str]]:
    if "instances" in row and (instances := _objects(row["instances"])):
        shared = {name: value for name, value in row.items() if name != "instances"}
        for instance in instances:
            yield shared | {column_name(str(key)): value for key, value in instance.items()}, " in instances"
    elif isinstance(request := row.get("input"), dict) and "messages" in request:
        yield {name: value for name, value in row.items() if name != "input"} | request, " in input"
    elif "instruction" in row and isinstance(output := row.get("output"), list) and str in map(type, output):
        yield {"ranked" if name == "output" else name: value for name, value in row.items()}, " output, best first"
    elif columns.KNOWN.isdisjoint(row) and (rows := _wrapped_rows(row)):
        for item in rows:
            yield from _unwrapped({column_name(str(key)): value for key, value in item.items()})
    else:
        yield row, ""


def recognise(row: Fields, kind: str) -> Dialect | None:
    """How the row can be read as `kind`, if it can."""
    dialect = _dialect if len(row) <= columns.FEW else _dialect.__wrapped__
    return dialect(tuple(row), tuple(map(is_filled, row.values())), kind)


def richest_kind(row: Fields) -> str | None:
    """Replies that are scored one to a row count as instructions, since only other rows make pairs of them."""
    found = ((kind, recognise(row, kind)) for kind in reversed(RICHNESS))
    return next((kind for kind, dialect in found if dialect and not (kind == "preferences" and dialect.grade)), None)


@functools.lru_cache(maxsize=1024)
def _dialect(names: tuple[str, ...], are_filled: tuple[bool, ...], kind: str) -> Dialect | None:
    present = frozenset(names)
    leads = [name for name in columns.LEADS if name in present]
    has_chat = any(name in leads for name in columns.CHATS)
    filled = dict.fromkeys(itertools.compress(names, are_filled))
    blank = present.difference(filled)
    # A table that mixes shapes has the columns of all of them, and a row is in the one that it fills.
    possible = [form for form in forms_of(present) if leads or form.kind == "preferences"]
    forms = [form for form in possible if _any(form.replies, filled)]
    forms = [form for form in forms if not any(set(form.replies) < set(other.replies) for other in forms)]
    if not forms and not _any(columns.CHATS, filled):
        forms = possible[:1]

    pairs = [form for form in forms if form.kind == "preferences"]
    labels = [name for name in columns.LABELS if name in filled]
    scores = [name for name in columns.SCORES if name in (present if kind == "preferences" else filled)]
    grades = (scores or labels) if kind == "preferences" else (labels or scores)
    grade = grades[0] if grades and not pairs and kind != "prompts" else None
    if kind == "preferences" and not pairs and len(grades) != 1:
        return None
    if not forms and not (leads if kind == "prompts" else has_chat):
        return None
    if kind == "preferences":
        forms = pairs or forms

    systems = [name for name in columns.SYSTEMS if name in present]
    read = [*systems, *leads, *(name for form in forms for name in form.replies + form.verdict), *filter(None, [grade])]
    family = next((f"{family} " for marks, family in _FAMILIES.items() if set(marks) <= set(read)), "")
    placed = {*read, *columns.TOOLS}
    unread = tuple(name for name in filled if name not in placed)
    return Dialect(family + "/".join(dict.fromkeys(read)), tuple(forms), grade, blank, unread, bool(leads))


def _any(names: Collection[str], among: Collection[str]) -> bool:
    return any(name in among for name in names)


def _wrapped_rows(row: Fields) -> list[Fields]:
    """The array in {"data": […]}. Under another key, a list may as well be the turns of one conversation."""
    found = [row[name] for name in _WRAPPERS if name in row]
    rows = _objects(found[0]) if len(found) == 1 else []
    return rows if rows and not columns.KNOWN.isdisjoint(column_name(str(key)) for key in rows[0]) else []


def _objects(value: object) -> list[Fields]:
    try:
        items = listed(value, "")
    except Unusable:
        return []
    return items if all(isinstance(item, dict) for item in items) else []
