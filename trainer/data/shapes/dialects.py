"""The shapes in which data comes. A dialect is a set of columns: those of a prompt, and those of a form of replies."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from kfp_rlhf.trainer.config import FEEDBACK, INSTRUCTIONS, KINDS, PREFERENCES, PROMPTS, column_name, columns
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.records import Fields, Unusable
from kfp_rlhf.trainer.data.shapes.exports import from_arena, is_arena
from kfp_rlhf.trainer.data.shapes.replies import Form, forms_of
from kfp_rlhf.trainer.data.shapes.values import is_filled, listed

_RICHEST_FIRST = sorted(KINDS, key=lambda kind: -len(KINDS[kind].replies))
_WRAPPERS = ("data", "rows", "records", "examples")
_FAMILIES = {
    ("preferred_output",): "OpenAI",
    ("conversations",): "ShareGPT",
    ("score_chosen", "score_rejected"): "UltraFeedback",
    ("instruction", "context", "response"): "Dolly",
    ("instruction", "output"): "Alpaca",
    ("context", "chosen"): "ColossalChat",
}
RATED = frozenset((*columns.VOTES, *columns.SCORES, *columns.EDITS))  # With one, a single reply may be of any kind.
_WRAPPING = frozenset(("instances", "input", "instruction", "response_a", *_WRAPPERS))  # A row with none is plain.
_USUAL = {
    INSTRUCTIONS: (("messages",), *(("prompt", reply) for reply in columns.REPLIES)),
    PREFERENCES: (("prompt", "chosen", "rejected"), ("chosen", "rejected")),
}
_NEEDING_CARE = frozenset((*columns.TOOLS, *columns.UNCLEAR_WITH_PROMPT, *columns.UNCLEAR_WITH_REPLY, *columns.MARKS))


class Dialect(NamedTuple):
    name: str
    forms: tuple[Form, ...]  # More than one must agree. With none, any reply is the end of the row's messages.
    is_pair: bool  # Whether it has several replies.
    marks: tuple[str, ...]  # The columns that say what the row's one reply is worth.
    score: str | None  # Of those, the one by which it is compared with the other replies to its prompt.
    blank: frozenset[str]
    others: tuple[str, ...]  # The columns that hold something, and have no part in the record.
    has_prompt_column: bool  # Whether it has a column for a prompt, which may be blank.
    usual: tuple[str, ...]  # The columns of the prompt and the replies, if `usual.py` may know the shape.


def unwrapped(row: Fields) -> list[tuple[Fields, str]]:
    """The plain rows inside a row, each with a note on how it was taken out."""
    if _WRAPPING.isdisjoint(row):
        return [(row, "")]
    rows, size = _unwrapped(row), 0
    found = [next(rows)]
    for plain in rows:
        size += limits.size_of(plain[0])  # Each instance repeats the rest of the row.
        limits.check_expanded(size, "instances")
        found.append(plain)
    return found


def _unwrapped(row: Fields) -> Iterator[tuple[Fields, str]]:
    if "instances" in row and (instances := _objects(row["instances"])):
        shared = {name: value for name, value in row.items() if name != "instances"}
        for instance in instances:
            yield shared | {column_name(str(key)): value for key, value in instance.items()}, " in instances"
    elif isinstance(request := row.get("input"), dict) and "messages" in request:
        yield {name: value for name, value in row.items() if name != "input"} | request, " in input"
    elif "instruction" in row and isinstance(output := row.get("output"), list) and _has_text(output):
        yield {"ranked" if name == "output" else name: value for name, value in row.items()}, " output, best first"
    elif is_arena(row):
        yield from_arena(row), ""
    elif columns.KNOWN.isdisjoint(row) and (rows := _wrapped_rows(row)):
        for item in rows:
            yield from _unwrapped({column_name(str(key)): value for key, value in item.items()})
    else:
        yield row, ""


def recognise(row: Fields, kind: str) -> Dialect | None:
    """Returns the dialect in which the row can be read as `kind`, if there is one."""
    dialect = _dialect if len(row) <= columns.MOST_CACHED else _dialect.__wrapped__
    return dialect(tuple(row), tuple(map(is_filled, row.values())), kind)


def richest_kind(row: Fields) -> str | None:
    """Returns the kind with the most replies that the row holds. One scored reply is not a pair by itself."""
    found = ((kind, recognise(row, kind)) for kind in _RICHEST_FIRST)
    return next((kind for kind, dialect in found if dialect and (kind != PREFERENCES or dialect.is_pair)), None)


@functools.lru_cache(maxsize=1024)
def _dialect(names: tuple[str, ...], are_filled: tuple[bool, ...], kind: str) -> Dialect | None:
    present = frozenset(names)
    prompt_parts = [name for name in columns.PROMPT_PARTS if name in present]
    filled = dict.fromkeys(itertools.compress(names, are_filled))
    blank = present.difference(filled)
    # A table that mixes shapes has the columns of all of them, and a row is in the one that it fills.
    possible = [form for form in forms_of(present) if prompt_parts or form.kind == PREFERENCES]
    forms = [form for form in possible if filled.keys() & form.replies]
    forms = [form for form in forms if not any(set(form.replies) < set(other.replies) for other in forms)]
    if not forms and filled.keys().isdisjoint(columns.CHATS):
        forms = possible[:1]

    pairs = [form for form in forms if form.kind == PREFERENCES]
    is_chat = not present.isdisjoint(columns.CHATS)
    if not forms and not (prompt_parts if kind == PROMPTS else is_chat):
        return None
    marks, score = _marks(filled, kind) if kind != PROMPTS and not pairs else ((), None)
    if kind in (PREFERENCES, FEEDBACK):
        has_rival_scores = kind == PREFERENCES and len(filled.keys() & columns.SCORES) > 1
        if not pairs and (has_rival_scores or (present.isdisjoint(RATED) and (forms or not is_chat))):
            return None
        forms = pairs or forms

    systems = [name for name in columns.SYSTEMS if name in present]
    reply_parts = [name for form in forms for name in form.replies + form.verdict]
    read = [*systems, *prompt_parts, *reply_parts, *marks]
    family = next((f"{family} " for signs, family in _FAMILIES.items() if set(signs) <= set(read)), "")
    placed = {*read, *columns.TOOLS}
    # A prompt keeps a reply's column, such as `answer`, for a judge, unless the prompt is taken from that column.
    if kind == PROMPTS and filled.keys() & prompt_parts:
        placed -= set(reply_parts)
    others = tuple(name for name in filled if name not in placed)
    name = family + "/".join(dict.fromkeys(read))
    is_usual = tuple(read) in _USUAL.get(kind, ()) and _NEEDING_CARE.isdisjoint(filled) and blank.isdisjoint(read)
    usual = tuple(read) if is_usual else ()
    return Dialect(name, tuple(forms), bool(pairs), marks, score, blank, others, bool(prompt_parts), usual)


def _marks(filled: Collection[str], kind: str) -> tuple[tuple[str, ...], str | None]:
    """The columns that say what a row's one reply is worth, and the one by which it is compared with other rows."""
    votes, edits = ([name for name in names if name in filled] for names in (columns.VOTES, columns.EDITS))
    scores = [name for name in (columns.RATING, *columns.SCORES) if name in filled][:1]
    if votes and not (kind == PREFERENCES and scores):  # A vote says more than a model's score does.
        return (*votes, *(name for name in scores if name == columns.RATING), *edits), None
    return (*votes, *scores, *edits), scores[0] if scores and kind != FEEDBACK and not edits else None


def _wrapped_rows(row: Fields) -> list[Fields]:
    """The array in {"data": […]}. Under another key, a list may as well be the turns of one conversation."""
    found = [row[name] for name in _WRAPPERS if name in row]
    rows = _objects(found[0]) if len(found) == 1 else []
    return rows if rows and not columns.KNOWN.isdisjoint(column_name(str(key)) for key in rows[0]) else []


def _has_text(items: list[object]) -> bool:
    return any(isinstance(item, str) for item in items)


def _objects(value: object) -> list[Fields]:
    try:
        items = listed(value, "")
    except Unusable:
        return []
    return items if all(isinstance(item, dict) for item in items) else []
