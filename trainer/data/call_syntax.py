"""Reads tool calls out of a reply. The syntax comes from how the model's own template writes some known calls."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from kfp_rlhf.trainer.data.records import Message, Tool, ToolCall, json_value
from kfp_rlhf.trainer.data.template import CALL_ID, NAMES, calling
from kfp_rlhf.trainer.errors import InputError

_NAME = r"[\w.-]+"
_KEY = r"""(?P<key>[^\s"<>=:,(){}][^"<>=:,(){}\n]*?)"""
_VARIABLE = re.compile("|".join([*NAMES, CALL_ID]))
_PIECE = re.compile(rf"{_VARIABLE.pattern}|\w+|\S")
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+)(?=:)")
_TWO_ARGUMENTS = r"(?s)(.*)N7(.*?)K7(.*?){}(.*?)K8.*?{}(.*)"


class CallSyntax:
    """A call is a name, and then keys and values. JSON, XML and Python differ only in what stands between those."""

    def __init__(self, write: Callable[[Message], str]) -> None:
        """`write` gives the text of a reply. It raises ValueError for a template that writes no calls."""

        def parts(pattern: str, *arguments: dict[str, Any]) -> Sequence[str]:
            with contextlib.suppress(InputError):
                if match := re.fullmatch(pattern, write(calling(*arguments))):
                    return match.groups()
            return ()

        head, first, assign, between, end = parts(_TWO_ARGUMENTS.format(7007, 8008), {"K7": 7007, "K8": 8008})
        _, _, assign_text, _, _ = parts(_TWO_ARGUMENTS.format("V7", "V8"), {"K7": "V7", "K8": "V8"})
        # Where texts have no quotes, they may have a mark of their own.
        self._quote = assign_text.removeprefix(assign).strip() if assign_text.startswith(assign) else ""
        self._marks_text = not self._quote and assign_text != assign
        assigns = f"(?P<text>{_loose(assign_text)})|{_loose(assign)}" if self._marks_text else _loose(assign)

        def following(key: str, calls: Sequence[str], ends: Sequence[str]) -> re.Pattern[str]:
            call, last = ("|".join(map(_loose, each)) or "(?!)" for each in (calls, ends))
            return re.compile(rf"{_loose(key)}{_KEY}(?:{assigns})|(?:{call})(?P<name>{_NAME})|(?:{last})")

        self.is_marked = not head.lstrip().startswith("{")  # Or else any JSON may look like a call.
        self._start = re.compile(rf"{_loose(head.strip())}(?P<name>{_NAME})")
        self._after_name = following(first, parts(r"(?s).*N7(.*)N8.*", {}, {}), parts(r"(?s).*N7(.*)", {}))
        self._after_value = following(between, parts(r"(?s).*7007(.*)N8.*", {"K7": 7007}, {"K7": 8008}), [end])

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and the calls. One that is not well formed stays in the text."""
        rest, calls, done = [], [], 0
        for start in self._start.finditer(text):
            if start.start() >= done and (found := self._calls(text, start, tools)):
                rest.append(text[done : start.start()])
                calls += found[0]
                done = found[1]
        return "\n".join(filter(None, map(str.strip, [*rest, text[done:]]))), calls

    def _calls(self, text: str, at: re.Match[str], tools: Sequence[Tool]) -> tuple[list[ToolCall], int] | None:
        """The calls from this name on, and where they end."""
        calls: list[ToolCall] = []
        step: re.Match[str] | None = at
        while step and (step["name"] or step["key"]):
            if step["name"]:
                calls.append(ToolCall(type="function", function={"name": step["name"], "arguments": {}}))
                step = self._after_name.match(text, step.end())
                continue
            function, key = calls[-1]["function"], step["key"]
            is_text = bool(step["text"]) if self._marks_text else _is_text(tools, function["name"], key)
            function["arguments"][key], step = self._value(text, step.end(), is_text)
        return step and (calls, step.end())

    def _value(self, text: str, start: int, is_text: bool) -> tuple[Any, re.Match[str] | None]:
        """A value, and what follows it. It ends at the first place where it is whole."""
        unescaped: tuple[Any, re.Match[str] | None] = None, None
        after = self._after_value.search(text, start)
        while after:
            written, quote = text[start : after.start()].strip(), self._quote
            with contextlib.suppress(ValueError):
                return (written if is_text and not quote else self._literal(written)), after
            if not quote:
                return written, after
            if not unescaped[1] and quote != '"' and written.startswith(quote) and written[1:].endswith(quote):
                unescaped = written[len(quote) : -len(quote)], after  # Some templates put any text between quotes.
            after = self._after_value.search(text, after.start() + 1) if after.start() < len(text) else None
        return unescaped

    def _literal(self, written: str) -> Any:
        if len(self._quote) > 1:  # A token quotes texts, and keys are bare.
            pieces = written.split(self._quote)
            if len(pieces) % 2 == 0:
                raise ValueError(written)
            written = "".join(json.dumps(x) if n % 2 else _BARE_KEY.sub(r'"\1"', x) for n, x in enumerate(pieces))
        for parse in (json.loads, ast.literal_eval):
            faults = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
            with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
                if not isinstance(value := parse(written), tuple):
                    return json_value(value)
        raise ValueError(written)


def _loose(literal: str) -> str:
    """A pattern for a template's text, with any white space, and with any name or id where it has the probe's."""
    pieces = (_NAME if _VARIABLE.fullmatch(piece) else re.escape(piece) for piece in _PIECE.findall(literal))
    return r"\s*+".join(["", *pieces, ""])


def _is_text(tools: Sequence[Tool], name: str, key: str) -> bool:
    """Whether a tool says that this parameter is a string."""
    for tool in tools:
        match tool["function"]:
            case {"name": own, "parameters": {"properties": dict(properties)}} if own == name:
                return isinstance(schema := properties.get(key), dict) and schema.get("type") == "string"
    return False
