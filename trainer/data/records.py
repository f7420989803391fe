"""The shapes of prepared data, which are TRL's conversational ones."""

from typing import Any, Literal, NamedTuple, TypedDict


class Message(TypedDict):
    role: str  # system, user or assistant
    content: str


Conversation = list[Message]
Split = Literal["train", "heldout"]

# instructions: `messages`, which end with an assistant turn.
# preferences: `prompt` (which may be empty), and `chosen` and `rejected`, each one assistant turn.
# prompts: `prompt`, which ends with a user turn.
Record = dict[str, Conversation]
COLUMNS = {"instructions": ("messages",), "preferences": ("prompt", "chosen", "rejected"), "prompts": ("prompt",)}

Fields = dict[str, Any]  # A raw row, by the names of its columns.
Metrics = dict[str, Any]


class Broken(NamedTuple):
    """Stands for a raw row that cannot be parsed, in a file whose other rows can."""

    fault: str
    text: str


class Unusable(Exception):
    """A row that cannot be trained on. It is dropped, and counted under its reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
