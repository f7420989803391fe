"""Reads text, transcripts and messages as the turns of a conversation, and a row's prompt from its columns."""

import re
from collections.abc import Collection, Sequence
from itertools import compress
from operator import not_
from typing import Any, NamedTuple, cast

from kfp_rlhf.trainer.config import as_flags, column_name, columns
from kfp_rlhf.trainer.config.unicode import nfkc
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.answers import THINK
from kfp_rlhf.trainer.data.records import Conversation, Fields, Message, Tool, Unusable
from kfp_rlhf.trainer.data.shapes.calls import offering, read_calls, read_result, read_tools
from kfp_rlhf.trainer.data.shapes.values import Unclear, is_filled, is_part, listed, shown, text

_CALLING = ("function_call", "tool_call")  # The content of such a turn is its calls.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLING), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_READ = frozenset(("role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id", *_REASONING))
_USUAL = ("user", "assistant", "system")
_PROMPT_COLUMNS = frozenset((*columns.SYSTEMS, *columns.PROMPT_PARTS, *columns.TOOLS))
SPEAKERS = {"Human": "user", "Assistant": "assistant"}
_TRANSCRIPT = re.compile(r"\s*Human:")
SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_TAGGED = re.compile(r"\s*<Human>:.*<Assistant>:\s*\Z", re.DOTALL)
_TAG = re.compile(r"<(Human|Assistant)>:")
_COMPARED = 1 << 20  # Characters of a text. Normalising can make it 18 times as long.
MARKED = re.compile(r"\s*(?:Human:|<Human>:|\[)")  # Text that starts otherwise is plain: one turn, as it stands.
_STORED_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?:(?=.*["']role["']\s*:)(?=.*["']content["']\s*:)"""
    rf"""|(?=.*["']from["']\s*:\s*["'](?:{"|".join(_ROLES)})["']))""",
    re.DOTALL,
)


class Logged(dict[str, Any]):
    """A turn whose message had other keys. They play no part when turns are compared, and `logs.py` takes them off."""

    __slots__ = ("others",)
    others: Fields


class PromptTurns(NamedTuple):
    """What stands before a row's reply: its system turn, its earlier turns and its question."""

    system: Message | None
    turns: Conversation  # From a column of messages, they may hold the reply too.
    ends_in_a_cue: bool  # It was a transcript, which a reply continues.
    tools: list[Tool]

    def with_system(self, conversation: Conversation) -> Conversation:
        if self.system and conversation[:1] != [self.system]:
            conversation = [self.system, *conversation]
        turns = [each for each in conversation if each["role"] != "system" or each["content"].strip()]
        if not self.tools or not turns:
            return turns
        first, *rest = offering(self.tools, turns)
        return [with_others(first, turns[0].others) if isinstance(turns[0], Logged) else first, *rest]


def read_prompt_turns(row: Fields, blank: Collection[str]) -> PromptTurns:
    """`row` has the columns that hold something, and `blank` names the others."""
    if len(parts := _PROMPT_COLUMNS.intersection(row)) == 1:  # Nearly all.
        [name] = parts
        if name in columns.CHATS:
            return PromptTurns(None, messages(row[name]), False, [])
        if name in columns.QUESTIONS:
            return PromptTurns(None, prompt_turns(row[name]), is_open_transcript(row[name]), [])
    system, asked, chat = (_only(row, names) for names in (columns.SYSTEMS, columns.QUESTIONS, columns.CHATS))
    passages = tuple(name for name in columns.PASSAGES if name in row)
    earlier = history(row["history"]) if "history" in row else []
    question: Any = row.get(asked)
    if passages == ("input",) and not asked and not chat:
        question, passages = row["input"], ()
    elif passages[:1] == ("context",) and is_dialogue(row["context"]):
        if asked:
            earlier += prompt_turns(row["context"])
        else:
            question = row["context"]
        passages = passages[1:]

    if passages:
        if not asked and not chat and not set(blank).isdisjoint(columns.QUESTIONS):
            raise Unusable("empty_prompt")
        if asked in ("", "prompt") or chat or is_dialogue(question):  # Such a prompt may hold the passage already.
            joining = f"instruction={asked}" if asked and not chat else f"prompt={passages[0]}"
            raise Unclear(
                f"the column '{passages[0]}' may change what the row means. Make it part of the prompt with "
                f"{as_flags(joining)}, or leave it out with {as_flags(f'ignore={passages[0]}')}."
            )
        question = "\n\n".join(text(row[name]) for name in (asked, *passages))
    turns = joined(earlier, prompt_turns(question))
    if chat:
        turns = joined(turns, messages(row[chat]))
    tools = read_tools(row[offered]) if (offered := _only(row, columns.TOOLS)) else []
    return PromptTurns(turn("system", row[system]) if system else None, turns, is_open_transcript(question), tools)


def conflict(what: str, one: str, other: str) -> Unclear:
    return Unclear(
        f"both '{one}' and '{other}' could be {what}, and they differ. "
        f"Leave one out, as with {as_flags(f'ignore={other}')}."
    )


def _only(row: Fields, names: Sequence[str]) -> str:
    """Returns the first of these columns that the row has, if any. Its others must hold the same value."""
    found = [name for name in names if name in row]
    for other in found[1:]:
        if row[other] != row[found[0]]:
            raise conflict(f"the {found[0]}", found[0], other)
    return found[0] if found else ""


def normalised(words: str) -> str:
    """A text without its differences of Unicode form, case and white space."""
    words = words[:_COMPARED]
    return single_spaced(words.lower() if words.isascii() else nfkc(nfkc(words).casefold()))


def single_spaced(words: str) -> str:
    # Splitting is slow, and the only white space that is printable is the space.
    return words.strip() if words.isprintable() and "  " not in words else " ".join(words.split())


def turn(role: str, content: object) -> Message:
    return {"role": role, "content": text(content)}


def is_dialogue(prompt: object) -> bool:
    """Whether a prompt says who speaks, and so is not plain text."""
    return _is_messages(prompt) or is_open_transcript(prompt) or _is_tagged(prompt)


def prompt_turns(prompt: object) -> Conversation:
    if not is_filled(prompt):
        return []
    if isinstance(prompt, str) and not MARKED.match(prompt):
        return [turn("user", prompt)]
    if is_open_transcript(prompt):
        return _transcript(str(prompt))[:-1]
    if _is_tagged(prompt):
        return _spoken([part.strip() for part in _TAG.split(str(prompt), limits.TURNS + 1)])[:-1]
    return _turns(prompt, "user")


def answered(prompt: Conversation, reply: object, after_a_cue: bool) -> Conversation:
    """The conversation that a prompt and a reply make. `after_a_cue` says that the prompt was a transcript."""
    if isinstance(reply, str) and not after_a_cue and not MARKED.match(reply):
        return joined(prompt, [turn("assistant", reply)])
    if _is_transcript(reply) and (after_a_cue or not prompt or str(reply).startswith("\n\n")):
        return joined(prompt, _transcript(str(reply)))
    if after_a_cue and isinstance(reply, str):
        return prompt + _transcript(f"Assistant:{reply}")
    return joined(prompt, _turns(reply, "assistant"))


def joined(prompt: Conversation, rest: Conversation) -> Conversation:
    """Joins a prompt and more turns, which either continue the prompt or hold it already."""
    if not prompt or rest[: len(prompt)] == prompt:
        return rest
    if not rest or rest[0]["role"] == "assistant" or prompt[-1]["role"] != "user":
        return prompt + rest
    asked = [normalised(each["content"]) for each in rest if each["role"] == "user"]
    if len(prompt) == 1 and normalised(prompt[0]["content"]) in asked:
        return rest
    raise Unusable("prompt_mismatch")


def messages(value: object) -> Conversation:
    items = listed(value, "malformed_messages")
    limits.check_turns(len(items))
    turns: Conversation = []
    for item in items:
        if not isinstance(item, dict):
            raise Unusable("malformed_messages")
        is_usual = type(content := item.get("content")) is str and item.get("role") in _USUAL  # Nearly all.
        if is_usual and len(item) == 2:
            turns.append({"role": item["role"], "content": text(content)})
        elif is_usual and (others := _only_others(item)) is not None:
            logged: Any = Logged(role=item["role"], content=text(content))
            logged.others = others
            turns.append(logged)
        else:
            _add_message(item, turns)
            limits.check_turns(len(turns))
    return turns


def history(value: object) -> Conversation:
    """Messages, or Alpaca's pairs of a question and its answer."""
    items = listed(value, "malformed_messages")
    if all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        limits.check_turns(2 * len(items))
        return [each for asked, reply in items for each in (turn("user", asked), turn("assistant", reply))]
    return messages(items)


def _is_messages(value: object) -> bool:
    if isinstance(value, str):
        return _STORED_MESSAGES.match(value) is not None
    if isinstance(value, list):  # Or else the parts of one text.
        return not all(map(is_part, value))
    return isinstance(value, dict)


def _is_transcript(value: object) -> bool:
    return isinstance(value, str) and _TRANSCRIPT.match(value) is not None and "\n\nAssistant:" in value


def is_open_transcript(prompt: object) -> bool:
    return isinstance(prompt, str) and prompt.rstrip().endswith("\n\nAssistant:") and _is_transcript(prompt)


def _is_tagged(prompt: object) -> bool:
    """ColossalAI's form, `<Human>: … <Assistant>:`. White space around a tag is syntax."""
    return isinstance(prompt, str) and _TAGGED.match(prompt) is not None


def _transcript(words: str) -> Conversation:
    """Anthropic's HH form. The blank line before a speaker and the one space after are syntax."""
    return _spoken(SPEAKER.split("\n\n" + words.lstrip(), limits.TURNS + 1))


def _spoken(parts: list[str]) -> Conversation:
    """Makes turns of a split transcript. After the first part, speakers and their words alternate."""
    limits.check_turns(len(parts) // 2)
    return [{"role": SPEAKERS[parts[at]], "content": text(parts[at + 1])} for at in range(1, len(parts), 2)]


def _turns(value: object, role: str) -> Conversation:
    """Messages as they are, or plain text as one turn by `role`."""
    if not _is_messages(value):
        return [turn(role, value)]
    return messages([value] if isinstance(value, dict) else value)


def _only_others(item: dict[Any, Any]) -> Fields | None:
    """The filled keys of a message beside `role` and `content`, or None if one needs more care."""
    names, others = set(_READ), {}
    for key, value in item.items():
        if key != "role" and key != "content":
            if (name := column_name(str(key))) in names:
                return None
            names.add(name)
            if is_filled(value):
                others[name] = value
    return others


def _add_message(item: dict[Any, Any], turns: Conversation) -> None:
    fields = {column_name(str(key)): value for key, value in item.items()}
    # Parquet gives every message every key, with nothing in those that it did not have.
    speaker = column_name(str(fields.get("role") or fields.get("from") or ""))
    contents = [fields[key] for key in ("content", "value") if key in fields]
    given = [content for content in contents if content is not None]
    calls = [fields[key] for key in ("tool_calls", "function_call") if is_filled(fields.get(key))]
    if len(fields) < len(item) or not speaker or not (contents or calls) or given[:1] != given[-1:]:
        raise Unusable("malformed_messages")
    if speaker not in _ROLES:
        raise Unusable("unknown_role", f"a role is {shown(speaker)}")
    role, content = _ROLES[speaker], given[0] if given else None
    if role == "assistant":
        if speaker in _CALLING:
            _add_calls(content, turns)
        else:
            turns.append(_reply(content, [fields.get(key) for key in _REASONING] if len(fields) > 2 else [], calls))
    elif calls:
        raise Unusable("malformed_tool_call")
    elif role == "tool":
        turns.append(_result(content, fields.get("tool_call_id"), fields.get("name")))
    else:
        results, content = _parts(content, "tool_result")
        turns += [_result(part.get("content"), part.get("tool_use_id"), None) for part in results]
        if content or not results:
            turns.append(turn(role, content))
    if others := {key: fields[key] for key in fields if key not in _READ and key not in turns[-1]}:
        turns[-1] = with_others(turns[-1], others)


def with_others(message: Message, others: Fields) -> Message:
    logged: Any = Logged(message)
    logged.others = getattr(message, "others", {}) | {key: each for key, each in others.items() if is_filled(each)}
    return cast(Message, logged)


def _reply(content: object, reasoning: list[Any], calls: list[Any]) -> Message:
    thoughts, content = _parts(content, "thinking")
    uses, content = _parts(content, "tool_use", "tool_call")
    reply = turn("assistant", content)
    reasoning = [*reasoning, *(part.get("thinking") or part.get("text") for part in thoughts)]
    if texts := dict.fromkeys(map(text, filter(is_filled, reasoning))):
        reply["reasoning_content"] = "\n\n".join(texts)
    if found := [call for each in (*calls, *uses) for call in read_calls(each)]:
        reply["tool_calls"] = found
    return reply


def _add_calls(content: object, turns: Conversation) -> None:
    """A turn that is only calls belongs to the reply just before it, if there is one."""
    reasoning, content = (isinstance(content, str) and THINK.split(content)) or ("", content)
    reply = _reply("", [reasoning], [content])
    if "tool_calls" not in reply:
        raise Unusable("malformed_tool_call")
    if turns and turns[-1]["role"] == "assistant" and not reasoning:
        turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + reply["tool_calls"]
    else:
        turns.append(reply)


def _result(content: object, call_id: object, name: object) -> Message:
    result = turn("tool", read_result(content))
    if is_filled(call_id):
        result["tool_call_id"] = text(call_id)
    if is_filled(name):
        result["name"] = text(name)
    return result


def _parts(content: object, *types: str) -> tuple[list[Fields], object]:
    """The parts of a content that have one of these types, and the content without them."""
    if not isinstance(content, list):
        return [], content
    wanted = [isinstance(part, dict) and part.get("type") in types for part in content]
    return list(compress(content, wanted)), list(compress(content, map(not_, wanted)))
