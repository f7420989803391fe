"""Tokenization in which only a template can write a control token. The same characters in a user's text stay text."""

import json
import re
import secrets
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

# No text holds this: a number that is new in each process. The ids never depend on it.
_NUMBER = secrets.randbits(64) | 1 << 64
_MARK = f"\ufdd0{_NUMBER}"
_ESCAPED = re.compile(f"{_NUMBER}:([0-9]+);")  # In ASCII, which a template's JSON leaves as it is.
_CONTINUATION = f"{_MARK}-;"
_WINDOW = 1 << 16  # Characters. The tokenizer takes hundreds of bytes for each, so it gets a long text in part.
_EDGE = 256  # Tokens that the end of such a part may change.


class TextEncoder:
    """`escape` a user's text, put it through the template, and `encode` the result.

    In a private copy of the tokenizer, control tokens answer only to secret aliases. `encode` gives those aliases to
    the tokens that the template wrote, which are the ones that are not escaped. Ordinary text gets the ids that the
    tokenizer itself would give.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, control_ids: Collection[int], tags: Collection[str]) -> None:
        """`tags` are hidden from the template too, though they need not be control tokens."""
        definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        controls = [token for token in definition["added_tokens"] if token["id"] in control_ids]
        for token in controls:
            token["special"] = True
        self._tokenizer = Tokenizer.from_str(json.dumps(definition))
        self._tokenizer.encode_special_tokens = True

        self._aliases = {token["content"]: f"{_MARK}={token['id']};" for token in controls}
        aliases = [
            AddedToken(
                self._aliases[token["content"]], lstrip=token["lstrip"], rstrip=token["rstrip"], normalized=False
            )
            for token in controls
        ]
        self._tokenizer.add_tokens([*aliases, AddedToken(_CONTINUATION, normalized=False)])
        self._real_ids = {self._tokenizer.token_to_id(self._aliases[t["content"]]): t["id"] for t in controls}
        self._spellings = {t["id"]: t["content"] for t in controls if t["id"] != tokenizer.unk_token_id}

        spelled = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True)))
        # The start of a control token at the very end counts too: the next turn could complete it.
        begun = "|".join({re.escape(text[:size]) for text in self._aliases for size in range(1, len(text))})
        self._control = re.compile(spelled)
        self._initials = "".join({text[0] for text in (*self._aliases, *tags)})
        initial, guarded = f"(?=[{re.escape(self._initials)}])", "|".join([spelled, *map(re.escape, tags)])
        self._inside = re.compile(rf"{initial}(?=({guarded})).", re.DOTALL)
        self._dangerous = re.compile(rf"{initial}(?=({guarded})|(?:{begun})\Z).", re.DOTALL)

    def escape(self, text: str, kept: Collection[str] = (), ends_turn: bool = True) -> str:
        """The tokens in `kept` stay as they are."""
        if not any(initial in text for initial in self._initials):
            return text
        pattern = self._dangerous if ends_turn else self._inside
        return pattern.sub(lambda match: match[0] if match[1] in kept else f"{_NUMBER}:{ord(match[0])};", text)

    def encode(self, text: str, after: str = "", most: int | None = None) -> list[int]:
        """The ids of a piece of templated text. `after` is the piece before it, which it never merges with.

        A text of far more than `most` tokens loses its middle, which no cut to that length from either end can reach.
        """
        # A continuation gets no leading-space marker, and loses the space that a control token before it swallows.
        anchor = next((alias for token, alias in self._aliases.items() if after.endswith(token)), _CONTINUATION)
        text = self._control.sub(lambda match: self._aliases[match[0]], text)
        text = _ESCAPED.sub(lambda match: chr(int(match[1])), text)
        ids = self._ends(anchor + text, most)[1:] if after else self._ends(text, most)
        return [real for token in ids for real in self._real(token)]

    def count(self, text: str) -> int:
        """The number of tokens in a text. That of a very long one is estimated from its start."""
        start = text[: 4 * _WINDOW]
        return len(self.encode(start)) * len(text) // max(1, len(start))

    def _ends(self, text: str, most: int | None) -> list[int]:
        size = _WINDOW
        while most and 2 * size < len(text):
            if (
                len(head := self._ids(text[:size])) > most + _EDGE
                and len(tail := self._ids(text[-size:])) > most + _EDGE
            ):
                return head + tail
            size *= 2
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _real(self, token: int) -> list[int]:
        if token in self._spellings:  # A vocabulary that lists control tokens among its words, as Unigram ones do.
            return [piece for letter in self._spellings[token] for piece in self._ids(_CONTINUATION + letter)[1:]]
        return [self._real_ids.get(token, token)]
