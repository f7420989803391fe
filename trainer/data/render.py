"""The one place where a conversation becomes token ids and a loss mask."""

import bisect
import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from kfp_rlhf.trainer.config import templates
from kfp_rlhf.trainer.data.records import Conversation, Message, Unusable
from kfp_rlhf.trainer.data.samples import Comparison, Example, Prompt
from kfp_rlhf.trainer.data.tokens import TextEncoder
from kfp_rlhf.trainer.errors import InputError, first_line

_QUESTION, _ANSWER = Message(role="user", content="Q7"), Message(role="assistant", content="A7")
_SYSTEM = Message(role="system", content="S7")
_OTHER_TEMPLATE = "Set chat_template to `default`, or to a file with a template of your own."
# Finding the replies takes a rendering for each. Past this many turns, those that cannot fit are dropped first.
_FEW_TURNS = 16
_MARGIN = 16  # Tokens by which a text may be shorter when it is encoded in pieces.


class _Piece(NamedTuple):
    text: str
    is_reply: bool


class Renderer:
    """A training sequence is a generation prompt followed by a reply, each tokenized apart.

    So a prompt's ids are a prefix of the sequence whatever its last character, and masks come from lengths.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int], max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.plain = tokenizer.chat_template in (templates.PLAIN, templates.BOS + templates.PLAIN)

        opening, exchange = self._template([_QUESTION], cue=True), self._template([_QUESTION, _ANSWER], cue=False)
        if _QUESTION["content"] not in opening or _ANSWER["content"] not in exchange:
            raise InputError(f"The chat template leaves out the user's or the assistant's text. {_OTHER_TEMPLATE}")
        controls = {
            id_: token.content
            for id_, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in opening and token.content.strip())
        }
        self.control_ids = frozenset(controls)
        self._encoder = TextEncoder(tokenizer, controls)
        self._cue_length = len(self._encoder.encode(opening.rpartition(_QUESTION["content"])[2], after=" "))

        # The token with which the template ends a reply stops one too, even if the model's files leave it out.
        self._closing = exchange.rpartition(_ANSWER["content"])[2]
        end_of_turn = [id_ for id_ in self._encoder.encode(self._closing, after=" ") if id_ in controls][:1]
        self.stop_ids: list[int] = list(dict.fromkeys([*end_of_turn, tokenizer.eos_token_id, *stop_ids]))
        self._stop = re.compile("|".join(re.escape(controls[id_]) for id_ in self.stop_ids if id_ in controls))

    def example(self, messages: Conversation, train_on: Literal["all", "last"] = "all") -> Example:
        """Renders a conversation to imitate. A long one loses its end; with `last`, its oldest turns go first."""
        if train_on == "all":
            messages = self._first_turns(messages)
        for prompt in self._truncations(messages[:-1], math.inf if train_on == "all" else self.max_length):
            pieces = [*self._pieces(prompt), _Piece(self._last_reply(prompt, messages[-1]), is_reply=True)]
            encoded = self._encode(pieces)
            if train_on == "all" or sum(map(len, encoded)) <= self.max_length:
                break
        if train_on == "last":
            pieces = [_Piece(piece.text, is_reply=False) for piece in pieces[:-1]] + pieces[-1:]
        elif sum(piece.is_reply for piece in pieces) < sum(turn["role"] == "assistant" for turn in messages):
            raise InputError(
                "The chat template rewrites a reply once more turns follow, so earlier replies cannot be learned in "
                f"place. Set train_on to `last`. Or: {_OTHER_TEMPLATE}"
            )

        ids = [id_ for piece_ids in encoded for id_ in piece_ids]
        mask = [piece.is_reply for piece, piece_ids in zip(pieces, encoded, strict=True) for _ in piece_ids]
        mask = [False, *mask[1 : self.max_length]]
        while mask and not mask[-1]:
            mask.pop()
        if not mask:
            raise Unusable("prompt_too_long" if len(ids) > self.max_length else "nothing_to_predict")
        return Example(ids[: len(mask)], mask)

    def prompt(self, messages: Conversation, reserve: int) -> Prompt:
        """Renders a prompt that leaves `reserve` tokens free. A long one loses its oldest turns, then its start."""
        room = self.max_length - reserve
        for shorter in self._truncations(messages, room):
            ids = [id_ for piece_ids in self._encode(self._pieces(shorter)) for id_ in piece_ids]
            if len(ids) <= room:
                return Prompt(ids, messages, cut=len(shorter) < len(messages))
        # What stands before the last turn's text stays, unless it would take more room than that text.
        start = self._encoder.encode(self._opening([*shorter[:-1], _QUESTION]).rpartition(_QUESTION["content"])[0])
        if 2 * len(start) > room - self._cue_length:
            start = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
        if room <= len(start) + self._cue_length:
            raise InputError(
                f"A length of {self.max_length} tokens, with {reserve} of them for the reply, leaves no room for a "
                "prompt and the assistant's cue. Raise max_length, as far as the model allows, or shorten the replies."
            )
        return Prompt(start + ids[len(start) - room :], messages, cut=True)

    def comparison(self, prompt: Conversation, replies: Sequence[str], prompt_share: float = 0.5) -> Comparison:
        """Renders replies to be scored. It truncates the prompt before the replies, but not below its share."""
        cue = self._pieces(next(self._truncations(prompt, self.max_length)))[-1].text
        texts = [self._last_reply(prompt, Message(role="assistant", content=reply)) for reply in replies]
        encoded = [self._encoder.encode(text, after=cue) for text in texts]
        least = max(math.ceil(prompt_share * self.max_length), min(self._cue_length + 2, self.max_length // 2))
        ids = self.prompt(prompt, reserve=min(max(map(len, encoded)), self.max_length - least)).ids
        return Comparison(ids, [reply[: self.max_length - len(ids)] for reply in encoded])

    def whole(self, prompt: Conversation, reply: str) -> list[int]:
        """The ids of `apply_chat_template` for an exchange. A long one loses its start, but for a BOS."""
        for shorter in self._truncations(prompt, self.max_length):
            turns = self._escaped([*shorter, Message(role="assistant", content=reply)])
            if len(ids := self._encoder.encode(self._template(turns, cue=False))) <= self.max_length:
                return ids
        start = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
        return start + ids[len(start) - self.max_length :]

    def template_ids(self) -> set[int]:
        """The special and added tokens that the template writes around a conversation's text, with the stop token."""
        texts = [self._opening([_QUESTION]), self._last_reply([_QUESTION], _ANSWER)]
        for prompt in ([_QUESTION, _ANSWER, _QUESTION], [_SYSTEM, _QUESTION]):
            with contextlib.suppress(InputError):  # A template may refuse a second exchange, or a system turn.
                texts.append(self._opening(prompt))
        added = {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}
        return added.intersection(id_ for text in texts for id_ in self._encoder.encode(text))

    def scoring_template(self) -> str:
        """The template, made to end a conversation at its stop token, which is where a reward model is read."""
        template, stop = str(self.tokenizer.get_chat_template()), self._stop.search(self._closing)
        if stop and stop.end() == len(self._closing):
            return template
        ended = f"text[:{stop.end() - len(self._closing)}]" if stop else "text ~ eos_token"
        return (
            "{% set text %}" + template.removesuffix("\n") + "{% endset %}"
            "{{ " + ended + " if messages[-1].role == 'assistant' and not add_generation_prompt else text }}"
        )

    def text(self, reply: Sequence[int]) -> str:
        """A sampled reply as text. A stray control token stays in view, so that no judge overlooks it."""
        ids = reply[:-1] if reply and reply[-1] in self.stop_ids else reply
        if not self.plain:
            return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip()
        # Some tokenizers drop the space at the start of a text, which a continuation needs.
        anchor = self._encoder.encode("a")
        before, whole = self.tokenizer.batch_decode([anchor, [*anchor, *ids]], clean_up_tokenization_spaces=False)
        return str(whole[len(before) :])

    def is_far_too_long(self, messages: Conversation, room: float) -> bool:
        """Whether a conversation of many turns clearly cannot fit. It takes only one rendering."""
        return len(messages) > _FEW_TURNS and self.length(messages) > room + _MARGIN

    def length(self, messages: Conversation) -> int:
        """Counts the tokens of the uncut text, encoded in one piece. Unless it ends with a reply, the cue follows."""
        text = self._template(self._escaped(messages), cue=messages[-1]["role"] != "assistant")
        return len(self._encoder.encode(text))

    def _first_turns(self, messages: Conversation) -> Conversation:
        """A conversation without the exchanges that begin past max_length."""
        ends = [index + 1 for index, turn in enumerate(messages[:-1]) if turn["role"] == "assistant"]
        place = bisect.bisect(ends, False, key=lambda end: self.is_far_too_long(messages[:end], self.max_length))
        return messages[: ends[place]] if place < len(ends) else messages

    def _truncations(self, prompt: Conversation, room: float) -> Iterator[Conversation]:
        """Yields the prompt with ever more old exchanges removed, from the first that may fit. System turns stay."""

        def since(start: int) -> Conversation:
            return [turn for turn in prompt[:start] if turn["role"] == "system"] + prompt[start:]

        starts = [0, *[index for index, turn in enumerate(prompt) if turn["role"] == "user"][1:]]
        place = bisect.bisect(starts[:-1], False, key=lambda start: not self.is_far_too_long(since(start), room))
        return map(since, starts[place:])

    def _pieces(self, prompt: Conversation) -> list[_Piece]:
        """A generation prompt's text, cut around each earlier reply that stands in it as it was written."""
        text, pieces, done = self._opening(prompt), [], 0
        for index, turn in enumerate(prompt):
            if turn["role"] == "assistant":
                before, reply = self._opening(prompt[:index]), self._reply(prompt[:index], turn)
                if reply is not None and len(before) >= done and text.startswith(before + reply):
                    pieces += [_Piece(before[done:], is_reply=False), _Piece(reply, is_reply=True)]
                    done = len(before + reply)
        return [*pieces, _Piece(text[done:], is_reply=False)]

    def _opening(self, prompt: Conversation) -> str:
        """All that comes before a reply to `prompt`."""
        if prompt:
            return self._template(self._escaped(prompt), cue=True)
        return self._template([_ANSWER], cue=False).rpartition(_ANSWER["content"])[0].rstrip(" ")

    def _reply(self, prompt: Conversation, turn: Message) -> str | None:
        """What the template adds for a reply, through one stop token. None if it also changes what came before."""
        before, whole = self._opening(prompt), self._template(self._escaped([*prompt, turn]), cue=False)
        if not whole.startswith(before):
            return None
        reply = whole[len(before) :]
        stop = self._stop.search(reply)
        return reply[: stop.end()] if stop else reply + str(self.tokenizer.eos_token)

    def _last_reply(self, prompt: Conversation, turn: Message) -> str:
        reply = self._reply(prompt, turn)
        if reply is None:
            raise InputError(
                "The chat template's generation prompt is not the start of the conversation that it writes with a "
                f"reply, so a model would be trained on one text and asked with another. {_OTHER_TEMPLATE}"
            )
        return reply

    def _encode(self, pieces: Sequence[_Piece]) -> list[list[int]]:
        before = ["", *(piece.text for piece in pieces[:-1])]
        return [self._encoder.encode(piece.text, after) for piece, after in zip(pieces, before, strict=True)]

    def _escaped(self, messages: Conversation) -> Conversation:
        return [Message(role=turn["role"], content=self._encoder.escape(turn["content"])) for turn in messages]

    def _template(self, messages: Conversation, cue: bool) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue))
        except Exception as error:  # A template is a program, and can fail as any can.
            roles = ", ".join(turn["role"] for turn in messages)
            raise InputError(
                f"The chat template fails on a conversation with the turns {roles}: {first_line(error)}. "
                + _OTHER_TEMPLATE
            ) from None
