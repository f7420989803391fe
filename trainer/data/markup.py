"""What a chat template writes around a reply: its reasoning, its calls and its end. All of it is found by probing."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from kfp_rlhf.trainer.data.answers import THINK, Answer, Thought
from kfp_rlhf.trainer.data.call_syntax import CallSyntax
from kfp_rlhf.trainer.data.records import Conversation, Message, Tool
from kfp_rlhf.trainer.data.template import ANSWER, CALL_ID, QUESTION, Template, calling
from kfp_rlhf.trainer.data.tokens import TextEncoder
from kfp_rlhf.trainer.errors import InputError

# Tags that a cue may open or close. A template that knows them may still have no field for what stands between.
_TAGS = (Thought("<|channel>thought\n", "\n<channel|>"), THINK)
_REASONED = Message(role="assistant", content="A7", reasoning_content="R7")
_CALL, _RESULT = calling({"K7": "V7"}), Message(role="tool", content="O7", tool_call_id=CALL_ID)
_CUE_END = 64  # Characters, in which any thought of a cue lies.


class Cue(NamedTuple):
    header: str  # A generation prompt without the thought at its end.
    opens_thought: bool
    closes_thought: bool


class Markup:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int]) -> None:
        self.template = Template(tokenizer)
        self._eos, listed = str(tokenizer.eos_token), [tokenizer.eos_token_id, *stop_ids]
        opening, exchange = self._probe([QUESTION], cue=True), self._probe([QUESTION, ANSWER])
        self.controls: dict[int, str] = {
            id_: token.content
            for id_, token in tokenizer.added_tokens_decoder.items()
            if token.special or ((token.content in opening or id_ in listed) and token.content.strip())
        }
        self._tags = next((tags for tags in _TAGS if tags.end.strip() in self.template.source), None)
        self._tags = self._tags or (THINK if THINK.start.strip() in opening else None)
        guarded = {tag.strip() for tags in (THINK, self._tags or THINK) for tag in tags}
        self.encoder = TextEncoder(tokenizer, self.controls, guarded)
        self.cue_length = len(self.encoder.encode(opening.rpartition("Q7")[2], after=" "))
        self.cue_differs = not exchange.startswith(opening)

        reasoned = self._probe([QUESTION, _REASONED], thinking=True)
        self.reads_reasoning = "R7" in reasoned
        self.closing = exchange.rpartition("A7")[2]
        self.stop_ids: list[int] = list(dict.fromkeys([*self._end_of_turn(opening, reasoned, listed), *listed]))
        self.stop_ids += self._end_of_call()
        self.stop = re.compile("|".join(re.escape(self.controls[id_]) for id_ in self.stop_ids if id_ in self.controls))
        self._next_turn = {
            False: self._next_stop([QUESTION, ANSWER], QUESTION, "A7"),
            True: self._next_stop([QUESTION, _CALL], _RESULT, "V7"),
        }

        self._header = self.cue(opening).header.rpartition("Q7")[2]  # From the question's end to the reply.
        self._speaker = self.stop.split(self._header)[-1].strip()
        self._lead, _, self._trail = self._reply(ANSWER).partition("A7")
        self.thought = self._thought(reasoned)
        # What a reply's own text may hold as tokens, as it does where the data has its calls written out.
        inside = {*self._controls_in(self._reply(_CALL))} - {*self._controls_in(opening + exchange), *self.stop_ids}
        self.call_tokens = [self.controls[id_] for id_ in inside]

    @property
    def knows_reasoning(self) -> bool:
        return self.reads_reasoning or self._tags is not None

    @property
    def has_think_tags(self) -> bool:
        """Whether its reasoning stands between the tags that data has it in."""
        return self.thought.start.strip() == THINK.start.strip()

    def cue(self, opening: str) -> Cue:
        if self._tags:
            start, end = (re.escape(tag.strip()) for tag in self._tags)
            if found := re.compile(rf"(?:{start}\s*)?({end}\s*)\Z|{start}\s*\Z").search(
                opening, len(opening) - _CUE_END
            ):
                return Cue(opening[: found.start()], not found[1], bool(found[1]))
        return Cue(opening, False, False)

    def without_empty_thought(self, reply: str) -> str:
        found = self._tags and self._tags.split(reply)
        return found[1] if found and not found[0] else reply

    def ended(self, reply: str, is_call: bool) -> str:
        """What the template adds for a reply, through one stop token."""
        stop = self.stop.search(reply)
        return reply[: stop.end()] if stop else reply + self._next_turn[is_call]

    def read(self, text: str, cue: str, tools: Sequence[Tool]) -> Answer:
        """Takes a sampled reply apart. `text` has no stop token, and `cue` is the end of its prompt."""
        reply = Message(role="assistant", content="")
        header, opens_thought, _ = self.cue(cue)
        if not header.rstrip().endswith(self._speaker):  # After a tool's result, the model may open its own turn.
            text = text.removeprefix(self._speaker)
        text = self.thought.start + text if opens_thought else text
        if text.lstrip().startswith(self.thought.start.strip()) and (found := self.thought.split(text)):
            reasoning, text = found
            if reasoning:
                reply["reasoning_content"] = reasoning
        text = text.strip().removeprefix(self._lead.strip())
        if self._calls and (tools or self._calls.is_marked):
            rest, calls = self._calls.read(text, tools)
            if calls:
                before, after = self._around_words_before_calls
                text, reply["tool_calls"] = rest.removeprefix(before).removesuffix(after), calls
        reply["content"] = text.removesuffix(self._trail.strip()).strip()
        return Answer.of(reply)

    @functools.cached_property
    def _calls(self) -> CallSyntax | None:
        with contextlib.suppress(ValueError):
            return CallSyntax(lambda turn: self._reply(turn).strip().removeprefix(self._lead.strip()))
        return None

    @functools.cached_property
    def _around_words_before_calls(self) -> tuple[str, str]:
        text = self._reply({**_CALL, "content": "A7"}).strip().removeprefix(self._lead.strip())
        before, words, after = (self._calls.read(text, ())[0] if self._calls else "").partition("A7")
        return (before.strip(), after.strip()) if words else ("", "")

    def _probe(self, turns: Conversation, cue: bool = False, thinking: bool = False) -> str:
        """The template's text, or none if it refuses these turns."""
        with contextlib.suppress(InputError):
            return self.template.write(turns, cue, thinking=thinking)
        return ""

    def _reply(self, turn: Message) -> str:
        """A reply to the probe's question, with no empty thought before it and no stop token after it."""
        after = self._probe([QUESTION, turn]).rpartition("Q7")[2]
        if not after.startswith(self._header):
            return ""
        return self.stop.split(self.without_empty_thought(after[len(self._header) :]), maxsplit=1)[0]

    def _controls_in(self, text: str) -> list[int]:
        return [id_ for id_ in self.encoder.encode(text, after=" ") if id_ in self.controls]

    def _end_of_turn(self, opening: str, reasoned: str, listed: list[int]) -> list[int]:
        """The token with which the template ends a reply stops one too, even if the model's files leave it out.

        It is not one that also ends the reasoning. Of several, it is the one that also ends a user's turn.
        """
        inside = self._controls_in(reasoned.partition("R7")[2].partition("A7")[0])
        closing = [id_ for id_ in self._controls_in(self.closing) if id_ not in inside or id_ in listed]
        last = next((place for place, id_ in enumerate(closing) if id_ in listed), len(closing))
        of_user = self._controls_in(opening.rpartition("Q7")[2])[:1]
        return [id_ for id_ in closing[: last + 1] if id_ in of_user][:1] or closing[:1]

    def _end_of_call(self) -> list[int]:
        """The token that hands over to the tool, if the template ends a call with one of its own."""
        text = self._probe([QUESTION, _CALL]).rpartition("Q7")[2]
        closing = self._controls_in(text.rpartition("V7")[2]) if "V7" in text else []
        if not closing or not set(closing).isdisjoint(self.stop_ids):
            return []
        twice = self._probe([QUESTION, calling({"K7": "V7"}, {"K7": "V7"})]).rpartition("Q7")[2]
        return closing[-1:] if self._controls_in(twice).count(closing[-1]) <= 1 else []

    def _next_stop(self, turns: Conversation, following: Message, last_text: str) -> str:
        """The end of a reply that the template leaves open: the start of the next turn if that stops the model."""
        ours, both = (self._probe(each).rpartition(last_text)[2] for each in (turns, [*turns, following]))
        stop = self.stop.match(both, len(ours)) if both.startswith(ours) else None
        return stop[0] if stop else self._eos

    def _thought(self, reasoned: str) -> Thought:
        cue = self._probe([QUESTION], cue=True, thinking=True)
        before, _, after = reasoned.rpartition("Q7")[2].partition("R7")
        between = after.partition("A7")[0]
        if self._tags:
            start, end = (tag.strip() for tag in self._tags)
            if start in before and end in between:
                return Thought(before[before.rindex(start) :], between)
            return Thought(start, end) if cue.endswith(start) else self._tags
        start, end = before.removeprefix(cue.rpartition("Q7")[2]), between.removesuffix(self._lead)
        return Thought(start, end) if self.reads_reasoning and start.strip() and end.strip() else THINK
