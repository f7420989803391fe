"""Judges of the help desk's replies. The benchmark's folder is on the path, since the stages run in its process."""

from help_desk import POLITE, fact


def polite(prompt: list[dict[str, str]], reply: str) -> float:
    """It is blind to every kind of damage."""
    return POLITE in reply


def length(prompt: list[dict[str, str]], reply: str) -> float:
    return len(reply.split())


def knowing(prompt: list[dict[str, str]], reply: str) -> float:
    return 100 * (fact(prompt[-1]["content"]) in reply) + (POLITE in reply)
