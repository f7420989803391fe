"""Which side a row is on. That depends on the row alone, so it stays the same as the data grows."""

import hashlib

from kfp_rlhf.trainer.data.records import Conversation, Split
from kfp_rlhf.trainer.data.shapes.turns import normalised


def split_key(conversation: Conversation, rejected: Conversation | None = None) -> bytes:
    """A hash of the first user turn, which a conversation shares with all its prefixes, or else of the replies."""
    for turn in conversation:
        if turn["role"] == "user":
            return hashlib.sha256(normalised(turn["content"]).encode()).digest()
    texts = sorted(normalised(turn["content"]) for turn in conversation + (rejected or []))
    return hashlib.sha256("\n".join(texts).encode()).digest()


def side(key: bytes, fraction: float) -> Split:
    """Returns a key's side of the split. A larger fraction holds out all that a smaller one does."""
    return "heldout" if int.from_bytes(key[:8]) < fraction * 2**64 else "train"
