"""A judge that is a Python function: it scores a help desk's reply by three rules.

    rlhf run examples/custom-judge.yaml

A judge may also take a column of the prompt's row, as in `score(prompt, reply, answer)`.
"""

import re

BRUSH_OFFS = re.compile(r"no idea|read the website|not my job|ask someone else", re.IGNORECASE)
MOST_WORDS = 30


def score(prompt: list[dict[str, str]], reply: str) -> float:
    """`prompt` is the turns so far, each a `role` and a `content`. Of two replies, the higher score wins."""
    question, words = prompt[-1]["content"].strip().lower(), reply.split()
    answers = bool(words) and not BRUSH_OFFS.search(reply) and question not in reply.lower()
    is_brief = len(words) <= MOST_WORDS
    is_whole = reply.rstrip().endswith((".", "!", "?"))
    return 2.0 * answers + 0.5 * is_brief + 0.5 * is_whole
