"""The shapes in which data comes. A dialect is the columns that mark it, and a function that reads a row of them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kfp_rlhf.trainer.data.formats import Fields
from kfp_rlhf.trainer.data.records import Conversation, Message
from kfp_rlhf.trainer.data.turns import Unusable, is_transcript, messages, normalised, transcript, turn, turns


class Example(NamedTuple):
    """Whole conversations, each with its prompt. A row may hold several examples."""

    conversation: Conversation
    rejected: Conversation | None = None


class Unclear(Exception):
    """A row that can be read in more than one way. The message gives the cause and the remedy."""


class Dialect(NamedTuple):
    name: str
    kind: str  # The richest kind that it holds.
    columns: tuple[str, ...]
    read: Callable[[Fields], Iterator[Example]]


def _pair(row: Fields) -> Iterator[Example]:
    yield Example(_answered(row["prompt"], row["chosen"]), _answered(row["prompt"], row["rejected"]))


def _whole_pair(row: Fields) -> Iterator[Example]:
    chosen, rejected = _answered(None, row["chosen"]), _answered(None, row["rejected"])
    others = [name for name in row if name not in ("chosen", "rejected", "id") and isinstance(row[name], str | list)]
    if others and len(chosen) == len(rejected) == 1 and chosen[0]["content"] and rejected[0]["content"]:
        raise Unclear(
            f"the replies hold no prompt, and it may be in another column ({', '.join(others)}). "
            "Name that column 'prompt', or add an empty 'prompt' column if there is none."
        )
    yield Example(chosen, rejected)


def _completion(row: Fields) -> Iterator[Example]:
    if row.get("messages"):
        raise Unclear("it has both 'messages' and 'completion'. Remove the one that is not to be trained on.")
    yield Example(_answered(row["prompt"], row["completion"]))


def _messages(row: Fields) -> Iterator[Example]:
    if row.get("completion"):
        raise Unclear("it has 'messages' and 'completion'. If the first is the prompt, name it 'prompt'.")
    yield Example(_joined(_prompt_turns(row.get("prompt")), messages(row["messages"])))


def _prompt(row: Fields) -> Iterator[Example]:
    yield Example(_prompt_turns(row["prompt"]))


# A row is in the first dialect whose columns it has.
DIALECTS = (
    Dialect("prompt/chosen/rejected", "preferences", ("prompt", "chosen", "rejected"), _pair),
    Dialect("chosen/rejected", "preferences", ("chosen", "rejected"), _whole_pair),
    Dialect("prompt/completion", "instructions", ("prompt", "completion"), _completion),
    Dialect("messages", "instructions", ("messages",), _messages),
    Dialect("prompt", "prompts", ("prompt",), _prompt),
)
KNOWN_COLUMNS = {"system"}.union(*(dialect.columns for dialect in DIALECTS))

# In other people's formats these are part of the prompt, or say that the reply is a bad one.
_MEANINGFUL = {
    *("instruction", "input", "context", "history", "question", "query", "conversations"),
    *("system_prompt", "system prompt", "system_message", "image", "images", "label"),
}


def recognise(row: Fields) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if all(column in row for column in dialect.columns)), None)


def examples(dialect: Dialect, row: Fields) -> Iterator[Example]:
    """A row's examples, with the columns that any dialect may have beside its own."""
    for name in sorted(_MEANINGFUL.intersection(row).difference(dialect.columns)):
        if _is_filled(row[name]):
            raise Unclear(
                f"the column '{name}' may change what the row means, and the shape {dialect.name} has no place for it. "
                "Merge it into the other columns, or rename it to have it ignored."
            )
    if _is_filled(row.get("tools")) or _is_filled(row.get("functions")):
        raise Unusable("tool_calls")
    system = turn("system", row.get("system"))
    for conversation, rejected in dialect.read(row):
        yield Example(_under(system, conversation), rejected and _under(system, rejected))


def _is_filled(value: object) -> bool:
    return value is not None and str(value).strip() not in ("", "[]")


def _under(system: Message, conversation: Conversation) -> Conversation:
    whole = conversation if conversation[:1] == [system] else [system, *conversation]
    return [each for each in whole if each["role"] != "system" or each["content"].strip()]


def _is_open_transcript(prompt: object) -> bool:
    return is_transcript(prompt) and str(prompt).rstrip().endswith("\n\nAssistant:")


def _prompt_turns(prompt: object) -> Conversation:
    if _is_open_transcript(prompt):
        return transcript(str(prompt))[:-1]
    return turns(prompt, "user") if prompt is not None and str(prompt).strip() else []


def _answered(prompt: object, reply: object) -> Conversation:
    """The conversation that a prompt and a reply make. Either may be text or messages."""
    if is_transcript(reply) and (_is_open_transcript(prompt) or not prompt or str(reply).startswith("\n\n")):
        return _joined(_prompt_turns(prompt), transcript(str(reply)))
    if _is_open_transcript(prompt) and isinstance(reply, str):
        return transcript(f"{prompt}{reply}")
    return _joined(_prompt_turns(prompt), turns(reply, "assistant"))


def _joined(prompt: Conversation, rest: Conversation) -> Conversation:
    """`rest` either goes on from the prompt, or holds the prompt itself."""
    if not prompt or rest[: len(prompt)] == prompt:
        return rest
    if not rest or rest[0]["role"] == "assistant" or prompt[-1]["role"] != "user":
        return prompt + rest
    asked = [normalised(each["content"]) for each in rest if each["role"] == "user"]
    if len(prompt) == 1 and normalised(prompt[0]["content"]) in asked:
        return rest
    raise Unusable("prompt_mismatch")
