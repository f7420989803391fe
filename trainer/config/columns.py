"""The names of columns that mean something, and the user's mapping of other names to them."""

import functools
import re
import shlex
from collections.abc import Sequence
from typing import Any

from kfp_rlhf.trainer.config.unicode import nfkc
from kfp_rlhf.trainer.errors import InputError, suggest

SYSTEMS = ("system", "system_prompt", "system_message")
QUESTIONS = ("prompt", "instruction", "question", "query")
PASSAGES = ("context", "input")
CHATS = ("messages", "conversations", "conversation")
PROMPT_PARTS = (*QUESTIONS, *PASSAGES, "history", *CHATS)  # The columns that a prompt can be made of.

REPLIES = ("completion", "output", "response", "answer")
PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
)
PAIR_SCORES = (
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
)
RANKED = ("ranked", "ranked_responses")
LISTS = ("responses", "completions", "answers", "outputs", "replies")
LIST_SCORES = ("scores", "ratings", "rewards", "ranks")
SCORES = ("score", "rating", "reward", "rank")
LABELS = ("label", "kto_tag")  # True for a good reply, and false for a bad one.
STEMS = (*REPLIES, "reply", "conversation")
SIDES = tuple(
    (f"{stem}{gap}{one}", f"{stem}{gap}{other}")
    for stem in STEMS
    for gap in ("_", "")
    for one, other in (("a", "b"), ("0", "1"), ("1", "2"))
)
WINNERS = ("winner", "preference", "preferred", "better_response_id", "choice", "chosen", "label")

TOOLS = ("tools", "functions")
# No shape has a place for these, and a row without them may mean something else.
UNCLEAR_WITH_PROMPT = ("image", "images", "audio", "audios", "video", "videos", "choices", "options")
UNCLEAR_WITH_REPLY = (*LABELS, "solution")

_SIDE_SCORES = tuple(f"score{gap}{side}" for gap in ("_", "") for side in "ab012")
KNOWN = frozenset().union(
    *(SYSTEMS, PROMPT_PARTS, REPLIES, RANKED, LISTS, LIST_SCORES, SCORES, LABELS, WINNERS, _SIDE_SCORES, ["instances"]),
    *(*PAIRS, *PAIR_SCORES, *SIDES),
)
IGNORE = "ignore"
MOST_CACHED = 256  # Columns. To cache the shapes of wider rows would take too much memory.
_ABSENT = object()
_LONGEST_NAME = 10_000


def column_name(text: str) -> str:
    """`Response A` and `response-a` are `response_a`. A very long text is no name, and is not kept in the cache."""
    return _column_name(text) if len(text) <= _LONGEST_NAME else text


@functools.lru_cache(maxsize=4096)
def _column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", nfkc(text).replace("\ufeff", "").strip().lower())


def as_flags(*entries: str) -> str:
    """Returns a mapping as the flags that the user would write."""
    return "`" + " ".join(f"--columns {shlex.quote(entry)}" for entry in entries) + "`"


class ReadOptions:
    """What the user has said about raw files: `NAME=COLUMN` entries, and which sheets of a workbook to read."""

    def __init__(self, columns: Sequence[str] = (), sheets: Sequence[str] = ()) -> None:
        self.sheets = sheets
        self.sheets_found: set[str] = set()
        self._entries = [_parsed(entry) for entry in columns]
        self._found: set[str] = set()
        self.known = KNOWN.union(column for _, column in self._entries)

    def apply(self, place: str, row: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """Returns the row with its columns renamed, and the entries that applied. It skips columns that it lacks."""
        if not self._entries:
            return row, ""
        rest, renamed = dict(row), {}
        origins: dict[str, str] = {}
        for name, column in self._entries:
            path = [column] if column in row else column.split(".")
            if (value := _at(row, path)) is _ABSENT:
                continue
            self._found.add(column)
            rest.pop(path[0], None)
            if name == IGNORE:
                continue
            if name in renamed:
                raise InputError(f"{place}: both '{origins[name]}' and '{column}' are mapped to {name}. Map one.")
            renamed[name], origins[name] = value, column
        fields = rest | renamed
        sides = {column: name for name, column in origins.items()}
        for name in (fields.keys() & WINNERS) - {"chosen"}:  # A winner may be given by the name of its column.
            fields[name] = sides.get(column_name(str(fields[name])), fields[name])
        return fields, ", ".join(f"{name}={column}" for name, column in origins.items())

    def require_found(self) -> None:
        """Refuses an entry or a sheet that matched nothing, since a typo would lose data. Call it after reading."""
        for sheet in self.sheets:
            if self.sheets_found and sheet not in self.sheets_found:
                raise InputError(f"No workbook has the sheet '{sheet}'. {suggest(sheet, sorted(self.sheets_found))}")
        for name, column in self._entries:
            if column not in self._found:
                raise InputError(f"`columns` has {name}={column}, and no source has that column. Check its spelling.")


def _parsed(entry: str) -> tuple[str, str]:
    name, _, column = map(column_name, entry.partition("="))
    if not column:
        raise InputError(f"`columns` has '{entry}', which is not of the form NAME=COLUMN, as in prompt=Question.")
    if name not in KNOWN and name != IGNORE:
        usual = ("prompt", "completion", "system", "messages", "chosen", "rejected", "ranked", "winner", IGNORE)
        raise InputError(
            f"`columns` has '{entry}', and '{name}' is no name that is read. The file's own column comes after the "
            f"'='. {suggest(name, usual)}"
        )
    return name, column


def _at(value: Any, path: Sequence[str]) -> Any:
    for step in path:
        if isinstance(value, dict):
            value = next((item for key, item in value.items() if column_name(key) == step), _ABSENT)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
