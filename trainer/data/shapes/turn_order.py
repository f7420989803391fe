"""Brings the turns of a conversation as it happened into the order that chat templates take."""

import itertools
import operator
from typing import Any, NamedTuple

from kfp_rlhf.trainer.config import ReadOptions, columns
from kfp_rlhf.trainer.data.records import Conversation, Fields, Message
from kfp_rlhf.trainer.data.shapes.turns import Logged

_BEFORE = {"system": "", "user": "assistant", "assistant": "user"}


class Ordered(NamedTuple):
    turns: Conversation
    marks: dict[int, Fields]  # By the index of a reply, the keys that say what it is worth.
    opening: Conversation  # The replies that came before the user's first turn, and are left out.
    unread: list[str]  # The other keys of its messages.
    parts: dict[int, Conversation]  # By the index of a turn that was joined, its messages.


def is_in_order(conversation: Conversation) -> bool:
    """Whether it is an optional system turn and then the user and the assistant by turns, with no other keys."""
    before = ""
    for turn in conversation:
        role = turn["role"]
        if type(turn) is Logged or (_BEFORE.get(role) != before and (role != "user" or before == "user")):
            return False
        before = role
    return True


def in_order(conversation: Conversation, options: ReadOptions) -> Ordered:
    """Joins one speaker's messages in a row, and leaves out what the assistant says before the user has spoken."""
    roles = [turn["role"] for turn in conversation]
    before = conversation[: roles.index("user")] if "user" in roles else []
    opening, kept = [turn for turn in before if turn["role"] == "assistant"], conversation
    if opening:
        kept = [turn for turn in before if turn["role"] == "system"] + conversation[len(before) :]
    marks: dict[int, Fields] = {}
    unread: dict[str, None] = {}
    for index, turn in enumerate(kept):
        if type(turn) is Logged:
            for key, value in options.apply_to_message(turn.others).items():
                if key in columns.MARKS and turn["role"] == "assistant":
                    marks.setdefault(index, {})[key] = value
                else:
                    unread[key] = None
    # A copy of a `Logged` is a plain dictionary.
    ordered = Ordered([turn.copy() for turn in kept], marks, opening, list(unread), {})
    if opening or any(map(operator.eq, roles, roles[1:])):
        ordered = _with_runs_joined(ordered)
    if kept and "tools" in conversation[0]:
        ordered.turns[0]["tools"] = conversation[0]["tools"]
    return ordered


def _with_runs_joined(apart: Ordered) -> Ordered:
    ordered = Ordered([], {}, apart.opening, apart.unread, {})
    for _, group in itertools.groupby(range(len(apart.turns)), lambda index: apart.turns[index]["role"]):
        indices = list(group)
        run, marks = [apart.turns[index] for index in indices], [apart.marks.get(index, {}) for index in indices]
        if len(run) > 1 and _is_one_turn(run, marks):
            ordered.parts[len(ordered.turns)] = run
            run, marks = [_joined(run)], [next(filter(None, marks), {})]
        for turn, own in zip(run, marks, strict=True):
            if own:
                ordered.marks[len(ordered.turns)] = own
            ordered.turns.append(turn)
    return ordered


def _is_one_turn(run: Conversation, marks: list[Fields]) -> bool:
    """Messages stay apart if they were rated differently or edited, or if words follow a call that had no result."""
    given = list(filter(None, marks))
    is_marked_alike = all(own == given[0] and own.keys().isdisjoint(columns.EDITS) for own in given)
    calls = ["tool_calls" in turn for turn in run]
    return run[0]["role"] in ("user", "assistant") and is_marked_alike and calls == sorted(calls)


def _joined(run: list[Any]) -> Message:
    joined: Message = run[0].copy()
    joined["content"] = "\n\n".join(turn["content"] for turn in run if turn["content"].strip())
    if thoughts := [turn["reasoning_content"] for turn in run if "reasoning_content" in turn]:
        joined["reasoning_content"] = "\n\n".join(thoughts)
    if calls := [call for turn in run for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
