"""Tokenization in which only a template can write a control token. The same characters in a user's text stay text."""

import json
import re
import secrets
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

# No text holds this: a Unicode noncharacter, and a number that is new in each process. The ids never depend on it.
_MARK = f"\ufdd0{secrets.randbits(64)}"
_ESCAPED = re.compile(f"{_MARK}:([0-9]+);")
_CONTINUATION = f"{_MARK}-;"


class TextEncoder:
    """`escape` a user's text, put it through the template, and `encode` the result.

    In a private copy of the tokenizer, control tokens answer only to secret aliases. `encode` gives those aliases to
    the tokens that the template wrote, which are the ones that are not escaped. Ordinary text gets the ids that the
    tokenizer itself would give.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, control_ids: Collection[int]) -> None:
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
        self._dangerous = re.compile(rf"(?={spelled}|(?:{begun})\Z).", re.DOTALL)
        self._initials = {text[0] for text in self._aliases}

    def escape(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        return self._dangerous.sub(lambda match: f"{_MARK}:{ord(match[0])};", text)

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids of a piece of templated text. `after` is the piece before it, which it never merges with."""
        # A continuation gets no leading-space marker, and loses the space that a control token before it swallows.
        anchor = next((alias for token, alias in self._aliases.items() if after.endswith(token)), _CONTINUATION)
        text = self._control.sub(lambda match: self._aliases[match[0]], text)
        text = _ESCAPED.sub(lambda match: chr(int(match[1])), text)
        ids = self._ids(anchor + text)[1:] if after else self._ids(text)
        return [real for token in ids for real in self._real(token)]

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _real(self, token: int) -> list[int]:
        if token in self._spellings:  # A vocabulary that lists control tokens among its words, as Unigram ones do.
            return [piece for letter in self._spellings[token] for piece in self._ids(_CONTINUATION + letter)[1:]]
        return [self._real_ids.get(token, token)]
