"""The tokens that are sent to outside services."""

from kfp_rlhf.trainer.errors import InputError


def as_token(text: str, source: str) -> str:
    """A Secret that was made from a file ends in a newline, and an HTTP client's error would quote such a token."""
    if not text.strip().isprintable():
        raise InputError(f"{source} has more than one line.")
    return text.strip()
