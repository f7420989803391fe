"""The chat templates that come with the project. They travel with a model, so any server can apply them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from kfp_rlhf.trainer.config.uris import local_path
from kfp_rlhf.trainer.errors import InputError

# For a base model. It needs no token that the model lacks: a reply ends with the ordinary end token.
DEFAULT = (
    "{%- if tools -%}{{- 'Tools:' -}}"
    "{%- for tool in tools -%}{{- '\\n' ~ tool.function | default(tool) | tojson -}}{%- endfor -%}"
    "{{- '\\n\\n' -}}{%- endif -%}"
    "{%- for message in messages -%}"
    "{{- message.role | capitalize ~ ': ' ~ message.content | default('', true) -}}"
    "{%- for call in message.tool_calls or [] -%}"
    "{{- '\\n' if message.content or not loop.first -}}"
    "{{- '<tool_call>{\"name\": ' ~ call.function.name | tojson ~ ', \"arguments\": ' -}}"
    "{{- call.function.arguments | tojson ~ '}</tool_call>' -}}"
    "{%- endfor -%}"
    "{%- if message.role == 'assistant' -%}{{- eos_token -}}{%- endif -%}"
    "{%- if add_generation_prompt or not loop.last -%}{{- '\\n\\n' -}}{%- endif -%}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt -%}{{- 'Assistant:' -}}{%- endif -%}"
)

# For text continuation: the turns as they are, and the end token after a reply.
PLAIN = (
    "{%- for message in messages -%}"
    "{{- message.content -}}"
    "{%- if message.role == 'assistant' -%}{{- eos_token -}}{%- endif -%}"
    "{%- endfor -%}"
)

# Goes in front of either when the tokenizer starts every text with a token.
BOS = "{{- bos_token -}}"

NAMED = {"auto": None, "default": DEFAULT, "plain": PLAIN}

_GIVEN = ("messages", "tools", "documents", "add_generation_prompt")  # What a caller gives a template itself.


def read_template(setting: str) -> str | None:
    """The Jinja text that a `chat_template` setting names, or None for the model's own."""
    if setting in NAMED:
        return NAMED[setting]
    try:
        return local_path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise InputError(
            f"chat_template is '{setting}', which is not auto, default, plain or a readable UTF-8 Jinja file."
        ) from None


def parse_options(entries: Sequence[str]) -> dict[str, Any]:
    """Each `NAME=VALUE`. A value is JSON, or else text. `True` and `False` are booleans too."""
    options = {}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if not equals or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in _GIVEN or name in options:
            raise ValueError(f"each must be NAME=VALUE, with a name that comes once and is none of {', '.join(_GIVEN)}")
        try:
            options[name] = json.loads(value.lower() if value in ("True", "False") else value, parse_constant=str)
        except ValueError:
            options[name] = value
    return options


def with_options(template: str, entries: Sequence[str]) -> str:
    """The template with these options as its defaults. So they travel with a model, and a request can still differ."""
    options = parse_options(entries).items()
    return "".join(f"{_setting(name)}{value!r} %}}\n" for name, value in options) + template


def reads(template: str, option: str) -> bool:
    return re.search(rf"""(?<![\w.'"]){option}(?![\w'"])""", template) is not None


def sets(template: str, option: str) -> bool:
    """Whether `with_options` has given it this default."""
    return _setting(option) in template


def _setting(option: str) -> str:
    return f"{{% set {option} = {option} if {option} is not undefined else "
