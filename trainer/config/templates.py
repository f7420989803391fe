"""The chat templates that come with the project. They travel with a model, so any server can apply them."""

from kfp_rlhf.trainer.config.uris import local_path
from kfp_rlhf.trainer.errors import InputError

# For a base model. It needs no token that the model lacks: a reply ends with the ordinary end token.
DEFAULT = (
    "{%- for message in messages -%}"
    "{{- message.role | capitalize ~ ': ' ~ message.content -}}"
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
