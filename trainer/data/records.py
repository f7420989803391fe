"""The shapes of prepared data, which are TRL's conversational ones."""

from typing import Any, Literal, NamedTuple, Self, TypedDict

from kfp_rlhf.trainer.errors import InputError


class Message(TypedDict):
    role: str  # system, user or assistant
    content: str


Conversation = list[Message]
Split = Literal["train", "heldout"]

# instructions: `messages`, which end with an assistant turn.
# preferences: `prompt` (which may be empty), and `chosen` and `rejected`, each one assistant turn.
# prompts: `prompt`, which ends with a user turn. Read from prepared data, it may have its row's other `columns`.
Record = dict[str, Any]

Fields = dict[str, Any]  # A raw row, by the names of its columns.


class PromptRow(NamedTuple):
    """A prompt as a reward sees it."""

    messages: Conversation
    columns: Fields  # The row's other columns, such as the right answer.

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(record["prompt"], record.get("columns", {}))


def prompt_and_good_reply(record: Record) -> tuple[Conversation, str | None]:
    """Of a record of any kind. The good reply is the one to imitate, or the chosen one."""
    if "messages" in record:
        return record["messages"][:-1], record["messages"][-1]["content"]
    return record["prompt"], record["chosen"][0]["content"] if "chosen" in record else None


class JsonNumber(str):
    """A number in a JSON file, as it was typed. It is text in a conversation, and a number in another column."""

    __slots__ = ()


class Broken(NamedTuple):
    """Stands for a raw row that cannot be parsed, in a file whose other rows can."""

    fault: str
    text: str


class RowError(InputError):
    """An error in a row, from code that does not know the row's place. A caller puts that before the message."""


class Unusable(Exception):
    """A row that cannot be trained on. It is dropped, and counted under its reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
