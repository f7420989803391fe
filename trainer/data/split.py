"""Which side a row is on. That depends on the row alone, so it stays the same as the data grows."""

import hashlib

from kfp_rlhf.trainer.data.questions import question
from kfp_rlhf.trainer.data.records import Conversation, Split
from kfp_rlhf.trainer.data.shapes.turns import normalised


def split_key(conversation: Conversation, rejected: Conversation | None = None) -> bytes:
    """A hash of the first question, which a conversation shares with its prefixes, or else of the replies."""
    if (asked := question(conversation)) is not None:
        return text_key(asked)
    texts = sorted(normalised(turn["content"]) for turn in conversation + (rejected or []))
    return hashlib.sha256("\n".join(texts).encode()).digest()


def text_key(text: str) -> bytes:
    return hashlib.sha256(normalised(text).encode()).digest()


def side(key: bytes, fraction: float) -> Split:
    """Returns a key's side of the split. A larger fraction holds out all that a smaller one does."""
    return "heldout" if int.from_bytes(key[:8]) < fraction * 2**64 else "train"
