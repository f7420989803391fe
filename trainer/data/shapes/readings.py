"""Turns a row into conversations, and those into a record. A row that could be read in two ways is refused."""

from collections.abc import Sequence
from typing import NamedTuple

from kfp_rlhf.trainer.config import FEEDBACK, INSTRUCTIONS, PREFERENCES, PROMPTS, as_flags, columns
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.records import Conversation, Fields, Message, Record, Unusable
from kfp_rlhf.trainer.data.shapes.dialects import Dialect
from kfp_rlhf.trainer.data.shapes.ratings import is_plain_dislike
from kfp_rlhf.trainer.data.shapes.replies import Form, labelled
from kfp_rlhf.trainer.data.shapes.turns import PromptTurns, answered, conflict, read_prompt_turns
from kfp_rlhf.trainer.data.shapes.values import TRANSFORM, Unclear, is_filled, number

# For each turn, those that it may come after. A `call` is an assistant's turn with tool calls.
_FOLLOWS = {
    "system": ("",),
    "user": ("", "system", "assistant", "call", "tool"),
    "assistant": ("user", "tool"),
    "call": ("user", "tool"),
    "tool": ("call", "tool"),
}


class Reading(NamedTuple):
    """A conversation that a row gives, with its prompt. A pair has a second one, which ends in the worse reply."""

    conversation: Conversation
    rejected: Conversation | None = None
    dropped: str | None = None  # Why it is of no use as the kind that was asked for.
    label: bool | None = None  # Whether its last reply was liked.
    left_out: Sequence[str] = ()  # For each turn of its row that it does not teach, the reason.
    about: Message | None = None  # The reply that is dropped, if the row has others.
    scores: Sequence[float] = ()  # Of its reply and the worse one, where one row scores several.


def readings(dialect: Dialect, row: Fields, kind: str) -> list[Reading]:
    """As preferences, a row gives each of its pairs, as feedback each of its replies, and otherwise its best reply."""
    filled = {name: value for name, value in row.items() if name not in dialect.blank} if dialect.blank else row
    if dialect.others:
        _refuse_unclear_columns(dialect, filled, kind)
    prompt = read_prompt_turns(filled, dialect.blank)
    limits.check_turns(len(prompt.turns))
    if not dialect.forms:
        return [Reading(prompt.with_system(prompt.turns))]
    try:
        found = _agreed(dialect, row, prompt, kind)
    except (Unclear, Unusable) as fault:
        if kind != PROMPTS or not prompt.turns or getattr(fault, "reason", "") == "prompt_mismatch":
            raise
        return [Reading(prompt.with_system(prompt.turns))]  # What is wrong with the replies leaves the prompt good.
    if len(found[0].conversation) == 1 and found[0].conversation[0]["content"]:
        _allow_no_prompt(dialect, row)
    return found


def _agreed(dialect: Dialect, row: Fields, prompt: PromptTurns, kind: str) -> list[Reading]:
    """Reads the row in each of its forms, which must give the same conversations."""
    first = dialect.forms[0]
    found = _read(first, row, prompt, kind)
    for other in dialect.forms[1:]:
        if [each.conversation for each in _read(other, row, prompt, kind)] != [each.conversation for each in found]:
            ours, theirs = first.replies + first.verdict, other.replies + other.verdict
            rivals = (next((name for name in a if name not in b), a[0]) for a, b in ((ours, theirs), (theirs, ours)))
            raise conflict("what gives the reply", *rivals)
    return found


def _read(form: Form, row: Fields, prompt: PromptTurns, kind: str) -> list[Reading]:
    choices, turns = form.read(row), prompt.turns
    if len(choices) > 1 and kind in (
        PREFERENCES,
        FEEDBACK,
    ):  # Each pair has the prompt, and one that is dropped the whole row.
        limits.check_expanded(len(choices) * (limits.size_of(row) + limits.VALUE_SIZE * len(turns)), "pairs")
    if turns and turns[-1]["role"] == "assistant":  # UltraFeedback's `messages` repeat the chosen side.
        if answered(turns[:-1], choices[0].best, prompt.ends_in_a_cue) != turns:
            raise Unclear(
                "its messages end in a reply, and another column has a different one. "
                f"Leave one out, with {as_flags('ignore=COLUMN')}."
            )
        turns = turns[:-1]

    wholes: dict[int, Conversation] = {}  # A reply is in many pairs, and is read once.

    def whole(reply: object) -> Conversation:
        if id(reply) not in wholes:
            wholes[id(reply)] = prompt.with_system(answered(turns, reply, prompt.ends_in_a_cue))
            limits.check_turns(len(wholes[id(reply)]))
        return wholes[id(reply)]

    if kind == PREFERENCES:
        return [Reading(whole(each.best), whole(each.other), each.no_pair, scores=each.scores) for each in choices]
    best, other, _, no_best, scores = choices[0]
    # With no prompt, both replies decide the side of the split, as they do for the pair.
    rejected = whole(other) if not turns and is_filled(other) else None
    if kind == FEEDBACK:
        return [
            Reading(whole(reply), rejected and whole(other if reply is best else best), fault, label, scores=scores)
            for reply, label, fault in labelled(choices)
        ]
    return [Reading(whole(best), rejected, no_best if kind == INSTRUCTIONS else None, scores=scores)]


def _refuse_unclear_columns(dialect: Dialect, row: Fields, kind: str) -> None:
    for name in dialect.others:
        is_unclear = name in columns.UNCLEAR_WITH_PROMPT or (name in columns.UNCLEAR_WITH_REPLY and kind != PROMPTS)
        if is_unclear and row[name] != "[]":  # That is how a table holds an empty list.
            raise Unclear(
                f"the column '{name}' may change what the row means, and the shape {dialect.name} has no place for it. "
                f"Merge it into the other columns, or leave it out with {as_flags(f'ignore={name}')}."
            )
        if dialect.is_pair and kind != PROMPTS and is_plain_dislike(name, row[name]):
            raise Unclear(
                f"'{name}' is a dislike, and does not say of which of the row's replies. If it is not of the better "
                f"one, leave it out with {as_flags(f'ignore={name}')}. Otherwise {TRANSFORM}"
            )


def _allow_no_prompt(dialect: Dialect, row: Fields) -> None:
    """A blank `prompt` is how text with no prompt is written. A blank `question` is a mistake."""
    if dialect.has_prompt_column:
        if "prompt" not in row:
            raise Unusable("empty_prompt")
        return
    texts = [name for name in dialect.others if isinstance(row[name], str | list) and number(row[name]) is None]
    if others := [name for name in texts if name.rpartition("_")[2] != "id"]:
        raise Unclear(
            f"the replies hold no prompt, and it may be in another column ({', '.join(others)}). Name it, as with "
            f"{as_flags(f'prompt={others[0]}')}. If there is none, add {as_flags(*(f'ignore={n}' for n in others))}."
        )


def _prompt_of(conversation: Conversation) -> Conversation:
    return conversation[:-1] if conversation and conversation[-1]["role"] == "assistant" else conversation


def _as_prompt(reading: Reading) -> Record:
    if not (prompt := _prompt_of(reading.conversation)):
        raise Unusable("empty_prompt")
    _check_prompt(prompt)
    return {"prompt": prompt}


def _as_instruction(reading: Reading) -> Record:
    _check_reply(reading.conversation)
    _check_prompt(reading.conversation[:-1])
    return {"messages": reading.conversation}


def _as_preference(reading: Reading) -> Record:
    chosen, rejected = reading.conversation, reading.rejected or []
    _check_reply(chosen)
    _check_reply(rejected)
    prompt = chosen[:-1]
    if prompt != rejected[:-1]:
        raise Unusable("different_prompts")
    if chosen[-1] == rejected[-1]:
        raise Unusable("identical_sides")
    _check_prompt(prompt)
    return {"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:]}


def _as_feedback(reading: Reading) -> Record:
    conversation = _as_instruction(reading)["messages"]
    return {"prompt": conversation[:-1], "completion": conversation[-1:], "label": reading.label}


# For each kind, the function that makes its record or raises Unusable.
RECORDS = {PROMPTS: _as_prompt, INSTRUCTIONS: _as_instruction, PREFERENCES: _as_preference, FEEDBACK: _as_feedback}


def _check_reply(conversation: Conversation) -> None:
    if not conversation or conversation[-1]["role"] != "assistant" or _is_blank(conversation[-1]):
        raise Unusable("empty_reply")


def _check_prompt(prompt: Conversation) -> None:
    """A prompt is empty, or else an optional system turn, and turns from the user's to the user's or a tool's."""
    if not prompt:
        return
    before, has_blank = "", False
    for turn in prompt:
        role = "call" if "tool_calls" in turn else turn["role"]
        if before not in _FOLLOWS[role]:
            raise Unusable("result_without_call" if role == "tool" else "turns_do_not_alternate")
        has_blank = has_blank or (not turn["content"].strip() and _is_blank(turn))
        before = role
    if before not in _FOLLOWS["assistant"]:
        raise Unusable("empty_prompt" if before == "system" else "turns_do_not_alternate")
    if has_blank:
        raise Unusable("empty_turn")


def _is_blank(turn: Message) -> bool:
    """A call needs no words, and a tool may return nothing."""
    return not turn["content"].strip() and "tool_calls" not in turn and turn["role"] != "tool"
