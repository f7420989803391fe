"""Applies a chat template, with messages in the form that it reads, and finds what it would leave out."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from kfp_rlhf.trainer.config import templates
from kfp_rlhf.trainer.data import clock
from kfp_rlhf.trainer.data.records import Conversation, Message, Tool, ToolCall
from kfp_rlhf.trainer.errors import InputError, first_line

OTHER_TEMPLATE = "Set chat_template to `default`, or to a file with a template of your own."
QUESTION, ANSWER = Message(role="user", content="Q7"), Message(role="assistant", content="A7")
NAMES, CALL_ID = ("N7", "N8"), "I7I7I7I7I"  # Some templates insist on an id of nine characters.

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_DIRECTIVE = re.compile(r"%-?[aAbBcdeDFHIjmMpSTuUwWxXyYzZ]")
_SHOWN_ROLES, _KEPT_SHAPES = 12, 4096
_TEXTS = {"system": "the system turn", "user": "a user's turn", "assistant": "the reply", "tool": "a tool's result"}


def calling(*arguments: dict[str, Any]) -> Message:
    """A reply to probe a template with. It has a call for each set of arguments."""
    calls = [
        ToolCall(id=CALL_ID, type="function", function={"name": name, "arguments": given})
        for name, given in zip(NAMES, arguments, strict=False)
    ]
    return Message(role="assistant", content="", tool_calls=calls)


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        plain, with_tools = str(tokenizer.get_chat_template()), str(tokenizer.get_chat_template(tools=[]))
        self._texts = {False: _dated(plain), True: _dated(with_tools)}
        self.source = plain + with_tools
        # A reply with reasoning may need thinking switched on, unless the user has set the switch.
        switches = [name for name in _THINKING_SWITCHES if templates.reads(self.source, name)]
        is_set = any(templates.sets(self.source, name) for name in switches)
        self.switches = {} if is_set else dict.fromkeys(switches[:1], True)
        self._whole_shapes: set[tuple[tuple[str, bool], ...]] = set()

        self._takes_parts = self._takes_json = False
        if not self._writes([QUESTION, ANSWER], "Q7", "A7"):
            self._takes_parts = True  # A template for images too may read only a list of parts.
            self._takes_parts = self._writes([QUESTION, ANSWER], "Q7", "A7")
        if "Q7" not in self.write([QUESTION], cue=True) or "A7" not in self.write([QUESTION, ANSWER], cue=False):
            raise InputError(f"The chat template leaves out the user's or the assistant's text. {OTHER_TEMPLATE}")
        call = [QUESTION, calling({"K7": "V7"})]
        self._takes_json = not self._writes(call, "V7") or self._writes(call, "{'K7': 'V7'}")

    def write(self, turns: Conversation, cue: bool, tools: Sequence[Tool] = (), thinking: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [self._as_read(turn) for turn in turns],
                tools=list(tools) or None,
                chat_template=self._texts[bool(tools)],
                tokenize=False,
                add_generation_prompt=cue,
                **(self.switches if thinking else {}),
            )
        except Exception as error:  # A template is a program, and can fail as any can.
            roles = ", ".join(turn["role"] for turn in turns[:_SHOWN_ROLES]) + ", ..." * (len(turns) > _SHOWN_ROLES)
            raise InputError(
                f"The chat template fails on a conversation with the turns {roles}: {first_line(error)}. "
                + OTHER_TEMPLATE
            ) from None
        return str(text)

    def require_whole(self, turns: Conversation, tools: Sequence[Tool]) -> None:
        """Refuses a prompt, or a prompt and its reply, of which the template leaves something out.

        Each text gives way to a mark. Only an earlier reply's words may be missing, as they are when it is served.
        """
        shape = tuple((turn["role"], bool(turn["content"].strip())) for turn in turns)
        has_only_text = not tools and not any("tool_calls" in turn for turn in turns)
        if has_only_text and shape in self._whole_shapes:
            return
        wanted: dict[str, str] = {}

        def mark(what: str) -> str:
            wanted[text := f"x{len(wanted)}x7"] = what
            return text

        marked: Conversation = []
        for number, turn in enumerate(turns, start=1):
            marked.append(copy := turn.copy())
            copy.pop("reasoning_content", None)
            if turn["content"].strip():
                is_earlier_reply = turn["role"] == "assistant" and number < len(turns)
                beside = " that stands beside a tool call" if "tool_calls" in turn else ""
                copy["content"] = "A7" if is_earlier_reply else mark(_TEXTS[turn["role"]] + beside)
            if calls := turn.get("tool_calls"):
                what = "a tool call" if len(calls) == 1 else "one of a reply's several tool calls"
                copy["tool_calls"] = [
                    {**call, "function": {**call["function"], "arguments": {"K7": mark(what)}}} for call in calls
                ]
        offered = [tool | {"function": tool["function"] | {"name": mark("the row's tools")}} for tool in tools]
        text = self.write(marked, turns[-1]["role"] != "assistant", offered)
        if missing := dict.fromkeys(what for each, what in wanted.items() if each not in text):
            raise InputError(f"The chat template leaves out {' and '.join(missing)}. {OTHER_TEMPLATE}")
        if has_only_text and len(self._whole_shapes) < _KEPT_SHAPES and len(shape) <= _SHOWN_ROLES * 4:
            self._whole_shapes.add(shape)

    def _writes(self, turns: Conversation, *texts: str) -> bool:
        with contextlib.suppress(InputError):
            written = self.write(turns, cue=False)
            return all(text in written for text in texts)
        return False

    def _as_read(self, turn: Message) -> dict[str, Any]:
        read: dict[str, Any] = dict(turn)
        if self._takes_parts:
            read["content"] = [{"type": "text", "text": turn["content"]}]
        if "reasoning_content" in turn:
            read |= dict.fromkeys(("thinking", "reasoning"), turn["reasoning_content"])
        if self._takes_json and "tool_calls" in turn:
            read["tool_calls"] = [
                call | {"function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
                for call in read["tool_calls"]
                for function in [call["function"]]
            ]
        return read


def _dated(template: str) -> str:
    """Hides transformers' `strftime_now` behind a macro that knows one moment."""
    if "strftime_now" not in template:
        return template
    directives = sorted(set(_DIRECTIVE.findall(template)))
    filled = "".join(f" | replace({each!r}, {clock.now().strftime(each)!r})" for each in directives)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + template
