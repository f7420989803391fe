"""What stands before a row's reply: its system turn, its earlier turns and its question."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from kfp_rlhf.trainer.config import columns
from kfp_rlhf.trainer.config.columns import as_flags
from kfp_rlhf.trainer.data.records import Conversation, Fields, Message, Unusable
from kfp_rlhf.trainer.data.shapes.turns import (
    history,
    is_dialogue,
    is_open_transcript,
    joined,
    messages,
    prompt_turns,
    turn,
)
from kfp_rlhf.trainer.data.shapes.values import Unclear, text


class PromptTurns(NamedTuple):
    system: Message | None
    turns: Conversation  # From a column of messages, they may hold the reply too.
    ends_in_a_cue: bool  # It was a transcript, which a reply continues.

    def whole(self, conversation: Conversation) -> Conversation:
        if self.system and conversation[:1] != [self.system]:
            conversation = [self.system, *conversation]
        for each in conversation:
            if each["role"] == "system" and not each["content"].strip():
                return [kept for kept in conversation if kept["role"] != "system" or kept["content"].strip()]
        return conversation


def read_prompt_turns(row: Fields, blank: Collection[str]) -> PromptTurns:
    """`row` has the columns that hold something, and `blank` names the others."""
    systems, prompts, chats, passages = _lead_columns(
        tuple(row) if len(row) <= columns.FEW else tuple(columns.KNOWN & row.keys())
    )
    if not (systems or prompts or chats or passages or "history" in row):
        return PromptTurns(None, [], False)
    system, asked, chat = _only(row, systems), _only(row, prompts), _only(row, chats)
    earlier = history(row["history"]) if "history" in row else []
    question: Any = row.get(asked)
    if passages == ("input",) and not asked and not chat:
        question, passages = row["input"], ()
    elif passages[:1] == ("context",) and is_dialogue(row["context"]):
        if asked:
            earlier += prompt_turns(row["context"])
        else:
            question = row["context"]
        passages = passages[1:]

    if passages:
        if not asked and not chat and not set(blank).isdisjoint(columns.PROMPTS):
            raise Unusable("empty_prompt")
        if asked in ("", "prompt") or chat or is_dialogue(question):  # Such a prompt may hold the passage already.
            joining = f"instruction={asked}" if asked and not chat else f"prompt={passages[0]}"
            raise Unclear(
                f"the column '{passages[0]}' may change what the row means. Make it part of the prompt with "
                f"{as_flags(joining)}, or leave it out with {as_flags(f'ignore={passages[0]}')}."
            )
        question = "\n\n".join(text(row[name]) for name in (asked, *passages))
    turns = joined(earlier, prompt_turns(question))
    if chat:
        turns = joined(turns, messages(row[chat]))
    return PromptTurns(turn("system", row[system]) if system else None, turns, is_open_transcript(question))


def rivalry(what: str, one: str, other: str) -> Unclear:
    return Unclear(
        f"both '{one}' and '{other}' could be {what}, and they differ. "
        f"Leave one out, as with {as_flags(f'ignore={other}')}."
    )


@functools.lru_cache(maxsize=1024)
def _lead_columns(names: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    groups = (columns.SYSTEMS, columns.PROMPTS, columns.CHATS, columns.PASSAGES)
    return tuple(tuple(name for name in group if name in names) for group in groups)


def _only(row: Fields, found: Sequence[str]) -> str:
    """The first of these columns, if there is any. The others must say the same."""
    for other in found[1:]:
        if row[other] != row[found[0]]:
            raise rivalry(f"the {found[0]}", found[0], other)
    return found[0] if found else ""
