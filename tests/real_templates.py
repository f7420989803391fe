"""The chat templates of published models, as TRL's wheel holds them, and tokenizers for them."""

import importlib.util
import os
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_SPECIAL = re.compile(r"<[|\uff5c][^<>\s']+?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>")
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|assistant)>")
# What these models' generation_config.json lists, where the template ends a reply with no special token.
_STOPS = {"glm": ["<|user|>", "<|observation|>"], "laguna": ["</assistant>"]}


def _folder():
    installed = importlib.util.find_spec("trl")
    return Path(installed.origin).parent if installed else Path(__file__).parents[1] / ".bench" / "trl-1.20.0" / "trl"


FOLDER = _folder() / "chat_templates"
# Those that end in _training are TRL's own rewrites, which no model is served with.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))


def tokenizer_for(name):
    """It reads bytes, and has the template's markup as tokens. Also returns the stop ids that its model lists."""
    if not NAMES:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("TRL's templates are absent: run `make peers`")
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>")
    tokenizer.chat_template = template
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_ORDINARY.findall(template))))
    stops = next((tokens for family, tokens in _STOPS.items() if name.startswith(family)), [])
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)
