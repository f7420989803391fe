"""The shapes of prepared data, which are TRL's conversational ones."""

import math
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

from kfp_rlhf.trainer.errors import InputError

Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": a JSON schema}}


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    type: str
    function: Function
    id: NotRequired[str]


class Message(TypedDict):
    role: str  # system, user, assistant or tool
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]  # Of a tool's result, as is the name.
    name: NotRequired[str]
    tools: NotRequired[list[Tool]]  # The first turn has the row's, so that they go wherever its prompt goes.
    weight: NotRequired[int]  # 0 on a reply of an instruction that is only context, and is left out of the loss.


Conversation = list[Message]
Split = Literal["train", "heldout"]

# instructions: `messages`, which end with an assistant turn that is learned.
# preferences: `prompt` (which may be empty), and `chosen` and `rejected`, each one assistant turn.
# feedback: `prompt` (which may be empty), `completion`, which is one assistant turn, and `label`, true if it was liked.
# prompts: `prompt`, which ends with a user's or a tool's turn. Once prepared, it may have its row's other `columns`.
Record = dict[str, Any]

Fields = dict[str, Any]  # A raw row, by the names of its columns.


class PromptRow(NamedTuple):
    """A prompt as a reward sees it."""

    messages: Conversation
    columns: Fields  # The row's other columns, such as the right answer.

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(record["prompt"], record.get("columns", {}))


def tools_of(conversation: Conversation) -> list[Tool]:
    return conversation[0].get("tools", []) if conversation else []


def prompts_and_good_replies(record: Record) -> list[tuple[Conversation, Message | None]]:
    """Of a record of any kind. A good reply is chosen or liked, or is a conversation's last reply or a call."""
    if "label" in record:
        return [(record["prompt"], record["completion"][0] if record["label"] else None)]
    if "messages" not in record:
        return [(record["prompt"], record["chosen"][0] if "chosen" in record else None)]
    turns = record["messages"]
    if is_only_text(turns):
        return [(turns[:-1], turns[-1])]
    calls = [index for index, turn in enumerate(turns[:-1]) if "tool_calls" in turn and is_learned(turn)]
    turns = [{key: turn[key] for key in turn if key != "weight"} if "weight" in turn else turn for turn in turns]
    return [(turns[:index], turns[index]) for index in (*calls, -1)]


def is_learned(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def is_only_text(turns: Conversation) -> bool:
    """Whether each turn has only its role and its content."""
    return sum(map(len, turns)) == 2 * len(turns)


class JsonNumber(str):
    """A number in a JSON file, as it was typed. It is text in a conversation, and a number in another column."""

    __slots__ = ()


def json_value(value: Any) -> Any:
    """Returns a value in JSON's types. What JSON lacks, such as a date, bytes or infinity, becomes text."""
    if isinstance(value, dict):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, JsonNumber) and math.isfinite(float(value)):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    is_json = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


class Broken(NamedTuple):
    """Stands for a raw row that cannot be parsed, in a file whose other rows can."""

    fault: str
    text: str


class RowError(InputError):
    """An error in a row, from code that does not know the row's place. A caller puts that before the message."""


class Unusable(Exception):
    """A row that cannot be trained on. It is dropped, and counted under its reason."""

    def __init__(self, reason: str, fault: str = "") -> None:
        self.reason, self.fault = reason, fault  # The second shows the value at fault, where the reason is not enough.
