"""From a source to records of one kind, or to the reason why a row gives none."""

from collections.abc import Iterator
from dataclasses import dataclass

from kfp_rlhf.trainer.data.dialects import DIALECTS, KNOWN_COLUMNS, Dialect, Example, Unclear, examples, recognise
from kfp_rlhf.trainer.data.formats import Entry, read_entries
from kfp_rlhf.trainer.data.records import Conversation, Record
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.split import split_key
from kfp_rlhf.trainer.data.turns import Unusable
from kfp_rlhf.trainer.errors import InputError

# Each kind can be read as any kind before it.
_RICHNESS = ("prompts", "instructions", "preferences")


@dataclass(frozen=True)
class Row:
    place: str
    shape: str  # What was recognised, in words.
    record: Record | None = None
    dropped: str | None = None
    key: bytes = b""  # Decides a record's side of the split.


def read_rows(source: Source, kind: str) -> Iterator[Row]:
    """Every row in file order, duplicates included."""
    seen: set[str] = set()
    for entry in _entries(source):
        dialect = recognise(entry.fields)
        if dialect and _holds(dialect, kind):
            seen.update(entry.fields)
            yield from _rows(entry, dialect, kind)
        elif entry.fields.keys() <= seen:  # Writers of JSON often leave out a key that has no value.
            yield Row(entry.place, f"no shape ({entry.format})", dropped="missing_column")
        else:
            raise _unknown_shape(entry, kind)


def detect_kind(source: Source) -> str:
    """The richest kind that the first row's shape holds."""
    for entry in _entries(source):
        if dialect := recognise(entry.fields):
            return dialect.kind
        raise _unknown_shape(entry, None)
    raise InputError(f"{source.uri} holds no rows. Give a file that has some.")


def prompt_of(conversation: Conversation) -> Conversation:
    return conversation[:-1] if conversation and conversation[-1]["role"] == "assistant" else conversation


def _entries(source: Source) -> Iterator[Entry]:
    for name, path in source.files():
        yield from read_entries(name, path, KNOWN_COLUMNS)


def _holds(dialect: Dialect, kind: str) -> bool:
    return _RICHNESS.index(dialect.kind) >= _RICHNESS.index(kind)


def _unknown_shape(entry: Entry, kind: str | None) -> InputError:
    found = ", ".join(f"{name!r:.60}" for name in entry.fields) or "none"
    accepted = "; ".join(dialect.name for dialect in DIALECTS if kind is None or _holds(dialect, kind))
    return InputError(
        f"{entry.place}: this is no known shape of {kind or 'data'}. Columns found: {found}. "
        f"Shapes accepted: {accepted}. Rename the columns to one of those."
    )


def _rows(entry: Entry, dialect: Dialect, kind: str) -> Iterator[Row]:
    shape = f"{dialect.name} ({entry.format})"
    try:
        found = list(examples(dialect, entry.fields))
    except Unclear as doubt:
        raise InputError(f"{entry.place}: {doubt}") from None
    except Unusable as fault:
        yield Row(entry.place, shape, dropped=fault.reason)
        return
    for example in found:
        key = split_key(*example)
        try:
            record = _RECORDS[kind](example)
        except Unusable as fault:
            yield Row(entry.place, shape, dropped=fault.reason, key=key)
        else:
            promptless = len(example.conversation) == 1 and kind != "prompts"
            yield Row(entry.place, f"{shape} with no prompt" if promptless else shape, record, key=key)


def _as_prompt(example: Example) -> Record:
    prompt = prompt_of(example.conversation)
    _check_prompt(prompt)
    if not prompt:
        raise Unusable("empty_prompt")
    return {"prompt": prompt}


def _as_instruction(example: Example) -> Record:
    _check_reply(example.conversation)
    _check_prompt(example.conversation[:-1])
    return {"messages": example.conversation}


def _as_preference(example: Example) -> Record:
    chosen, rejected = example.conversation, example.rejected or []
    _check_reply(chosen)
    _check_reply(rejected)
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("different_prompts")
    if chosen == rejected:
        raise Unusable("identical_sides")
    _check_prompt(chosen[:-1])
    return {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}


_RECORDS = {"prompts": _as_prompt, "instructions": _as_instruction, "preferences": _as_preference}


def _check_reply(conversation: Conversation) -> None:
    if not conversation or conversation[-1]["role"] != "assistant" or not conversation[-1]["content"].strip():
        raise Unusable("empty_reply")


def _check_prompt(prompt: Conversation) -> None:
    """A prompt is empty, or else an optional system turn and turns that alternate from the user to the user."""
    if not prompt:
        return
    roles = [turn["role"] for turn in (prompt[1:] if prompt[0]["role"] == "system" else prompt)]
    if not roles:
        raise Unusable("empty_prompt")
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        raise Unusable("turns_do_not_alternate")
    if not all(turn["content"].strip() for turn in prompt):
        raise Unusable("empty_turn")
