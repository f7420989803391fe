"""Read the value of a column as turns of a conversation: text, a transcript, or messages."""

import ast
import contextlib
import re
import unicodedata
from typing import Any

from kfp_rlhf.trainer.data.json_rows import DECODER
from kfp_rlhf.trainer.data.records import Conversation, Message

_ROLES = ("system", "user", "assistant")
_TOOL_ROLES = ("tool", "function", "ipython")
_TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_STORED_MESSAGES = re.compile(r"""\s*\[\s*\{(?=.*["']role["']\s*:)(?=.*["']content["']\s*:)""", re.DOTALL)


class Unusable(Exception):
    """A row that cannot be trained on. It is dropped, and counted under its reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def normalised(text: str) -> str:
    """A text without its differences of Unicode form, case and white space."""
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).split())


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and _TRANSCRIPT.match(value) is not None


def transcript(text: str) -> Conversation:
    """Anthropic's HH form. The blank line before a speaker and the one space after are syntax."""
    _, *parts = _SPEAKER.split(text)
    return [
        turn("user" if speaker == "Human" else "assistant", content)
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def turn(role: str, content: object) -> Message:
    if content is None:
        content = ""
    if not isinstance(content, str):
        raise Unusable("not_text")
    try:
        content.encode()
    except UnicodeEncodeError:  # Half of a surrogate pair, which a JSON escape can spell.
        raise Unusable("invalid_unicode") from None
    return {"role": role, "content": content}


def turns(value: object, role: str) -> Conversation:
    """Messages as they are, or plain text as one turn by `role`."""
    if isinstance(value, dict):
        return [_message(value)]
    if isinstance(value, list) or (isinstance(value, str) and _STORED_MESSAGES.match(value)):
        return messages(value)
    return [turn(role, value)]


def messages(value: object) -> Conversation:
    if isinstance(value, str):
        value = _decode(value) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise Unusable("malformed_messages")
    return [_message(item) for item in value]


def _decode(cell: str) -> Any:
    """A list that a table keeps as text: in JSON, or as pandas writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return DECODER.decode(cell)
    if cell.lstrip().startswith("[{'"):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    raise Unusable("malformed_messages")


def _message(item: object) -> Message:
    fields = {str(key).strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    role = str(fields.get("role")).strip().lower()
    if role in _TOOL_ROLES or fields.get("tool_calls") or fields.get("function_call"):
        raise Unusable("tool_calls")
    if not isinstance(item, dict) or len(fields) < len(item) or not {"role", "content"} <= fields.keys():
        raise Unusable("malformed_messages")
    if role not in _ROLES:
        raise Unusable("unknown_role")
    if fields.get("weight") not in (None, 1):  # OpenAI's mark for a turn that must not be learnt.
        raise Unusable("weighted_turn")
    return turn(role, fields["content"])
