"""From a row in a known dialect to whole conversations. What could be read in two ways is refused."""

from typing import NamedTuple

from kfp_rlhf.trainer.config import columns
from kfp_rlhf.trainer.config.columns import as_flags
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.records import Conversation, Fields, Unusable
from kfp_rlhf.trainer.data.shapes.dialects import Dialect
from kfp_rlhf.trainer.data.shapes.prompt_turns import PromptTurns, read_prompt_turns, rivalry
from kfp_rlhf.trainer.data.shapes.replies import Form
from kfp_rlhf.trainer.data.shapes.turns import answered
from kfp_rlhf.trainer.data.shapes.values import Unclear, is_filled, number, score


class Reading(NamedTuple):
    """Whole conversations, each with its prompt."""

    conversation: Conversation
    rejected: Conversation | None = None
    dropped: str | None = None  # Why it is of no use as the kind that was asked for.


def readings(dialect: Dialect, row: Fields, kind: str) -> list[Reading]:
    """As preferences, a row gives each of its pairs. As another kind it gives one reading, of its best reply."""
    try:
        return _readings(dialect, row, kind)
    except limits.PastLimit as fault:
        raise Unclear(str(fault)) from None  # The caller names the row's place.


def _readings(dialect: Dialect, row: Fields, kind: str) -> list[Reading]:
    filled = {name: value for name, value in row.items() if name not in dialect.blank} if dialect.blank else row
    _refuse_doubts(dialect, filled, kind)
    lead = read_prompt_turns(filled, dialect.blank)
    limits.check_turns(len(lead.turns))
    if not dialect.forms:
        return [Reading(lead.whole(lead.turns))]
    try:
        found = _agreed(dialect, row, lead, kind)
    except (Unclear, Unusable) as fault:
        if kind != "prompts" or not lead.turns or getattr(fault, "reason", "") == "prompt_mismatch":
            raise
        return [Reading(lead.whole(lead.turns))]  # What is wrong with the replies leaves the prompt good.
    if len(found[0].conversation) == 1 and found[0].conversation[0]["content"]:
        _allow_no_prompt(dialect, row)
    return found


def grade(column: str, value: object) -> float:
    """A row's score, or 1 and 0 for a label that calls its reply good or bad."""
    if column not in columns.LABELS:
        return score(value, column)
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise Unclear(
            f"the column '{column}' may change what the row means, and is neither true nor false. Leave it out with "
            f"{as_flags(f'ignore={column}')}, or pair the replies to a prompt by it with {as_flags(f'score={column}')}."
        )
    return word == "true"


def _agreed(dialect: Dialect, row: Fields, lead: PromptTurns, kind: str) -> list[Reading]:
    first = dialect.forms[0]
    found = _read(first, row, lead, kind)
    for other in dialect.forms[1:]:
        if [each.conversation for each in _read(other, row, lead, kind)] != [each.conversation for each in found]:
            ours, theirs = first.replies + first.verdict, other.replies + other.verdict
            rivals = (next((name for name in a if name not in b), a[0]) for a, b in ((ours, theirs), (theirs, ours)))
            raise rivalry("what gives the reply", *rivals)
    return found


def _read(form: Form, row: Fields, lead: PromptTurns, kind: str) -> list[Reading]:
    choices, prompt = form.read(row), lead.turns
    if len(choices) > 1 and kind == "preferences":  # Each pair has the prompt, and one that is dropped the whole row.
        limits.check_expanded(len(choices) * (limits.size_of(row) + limits.VALUE_SIZE * len(prompt)), "pairs")
    if prompt and prompt[-1]["role"] == "assistant":  # UltraFeedback's `messages` repeat the chosen side.
        if answered(prompt[:-1], choices[0].best, lead.ends_in_a_cue) != prompt:
            raise Unclear(
                "its messages end in a reply, and another column has a different one. "
                f"Leave one out, with {as_flags('ignore=COLUMN')}."
            )
        prompt = prompt[:-1]

    wholes: dict[int, Conversation] = {}  # A reply is in many pairs, and is read once.

    def whole(reply: object) -> Conversation:
        if id(reply) not in wholes:
            wholes[id(reply)] = lead.whole(answered(prompt, reply, lead.ends_in_a_cue))
            limits.check_turns(len(wholes[id(reply)]))
        return wholes[id(reply)]

    if kind == "preferences":
        return [Reading(whole(best), whole(other), no_pair) for best, other, no_pair, _ in choices]
    best, other, _, no_best = choices[0]
    # With no prompt, both replies decide the side of the split, as they do for the pair.
    rejected = whole(other) if not prompt and is_filled(other) else None
    return [Reading(whole(best), rejected, no_best if kind == "instructions" else None)]


def _refuse_doubts(dialect: Dialect, row: Fields, kind: str) -> None:
    for name in dialect.unread:
        is_doubt = name in columns.PROMPT_DOUBTS or (name in columns.REPLY_DOUBTS and kind != "prompts")
        if is_doubt and row[name] != "[]":  # That is how a table holds an empty list.
            raise Unclear(
                f"the column '{name}' may change what the row means, and the shape {dialect.name} has no place for it. "
                f"Merge it into the other columns, or leave it out with {as_flags(f'ignore={name}')}."
            )
    for name in columns.TOOLS:
        if name in row and row[name] != "[]":
            raise Unusable("tool_calls")


def _allow_no_prompt(dialect: Dialect, row: Fields) -> None:
    """A blank `prompt` is how text with no prompt is written. A blank `question` is a mistake."""
    if dialect.has_lead:
        if "prompt" not in row:
            raise Unusable("empty_prompt")
        return
    texts = [name for name in dialect.unread if isinstance(row[name], str | list) and number(row[name]) is None]
    if others := [name for name in texts if name.rpartition("_")[2] != "id"]:
        raise Unclear(
            f"the replies hold no prompt, and it may be in another column ({', '.join(others)}). Name it, as with "
            f"{as_flags(f'prompt={others[0]}')}. If there is none, add {as_flags(*(f'ignore={n}' for n in others))}."
        )
