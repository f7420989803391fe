"""The shapes of prepared data, which are TRL's conversational ones."""

from typing import Any, Literal, TypedDict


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

Metrics = dict[str, Any]
