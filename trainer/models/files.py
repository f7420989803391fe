"""Which files of a model's folder transformers reads, and what code it would run. Imports no torch."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from wcmatch import glob

from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.store import MANIFEST, STARTED

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
SMALL_FILES = (
    *(CONFIG, "generation_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *(TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "*.model", "*.spm", "bpe.codes", "prophetnet.tokenizer"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
)
# In transformers' order of preference.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_HEADS = ("head.safetensors", "readout.safetensors")
_OTHER_COPIES = (".safetensors", ".bin", ".pth", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite")


@dataclass(frozen=True)
class ModelFiles:
    names: list[str]  # At any depth.
    read: Callable[[str], bytes]
    _texts: dict[str, bytes] = field(default_factory=dict)  # Each file is read once.

    def parsed(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if the model has no such file."""
        if name not in self._texts:
            self._texts[name] = self.read(name) if name in self.names else b"{}"
        try:
            values = json.loads(self._texts[name])
        except ValueError as error:
            raise InputError(f"Its {name} is not valid JSON: {first_line(error)}.") from None
        if not isinstance(values, dict):
            raise InputError(f"Its {name} is not a JSON object.")
        return values

    def small(self) -> list[str]:
        """The configuration, the tokenizer and the chat templates."""
        versions = self.parsed(CONFIG).get("configuration_files") or []
        versions = [*versions, *(self.parsed(TOKENIZER_CONFIG).get("fast_tokenizer_files") or [])]
        return [*glob.globfilter(self.names, SMALL_FILES, flags=glob.CASE | glob.DOTGLOB), *self._present(versions)]

    def weights(self) -> list[str]:
        """The one checkpoint that loads, of the several that a model may have."""
        first = self._present([self.parsed(CONFIG).get("transformers_weights"), *_CHECKPOINTS])[:1]
        index = self.parsed(first[0]) if first and first[0].endswith(".json") else {}
        shards = index["weight_map"].values() if isinstance(index.get("weight_map"), dict) else ()
        return first + self._present([*shards, *_HEADS])

    def for_own_code(self) -> list[str]:
        """A model's own code may read any file. Those that tools leave in its folder are not the model's."""
        paths = [PurePosixPath(name) for name in self.names]
        outputs = {path.parent for path in paths if path.name in (MANIFEST, STARTED)} - {PurePosixPath()}
        return [
            str(path)
            for path in paths
            if not outputs.intersection(path.parents)
            and not any(p.startswith((".", "__pycache__")) for p in path.parts)
        ]

    def beside_weights(self) -> list[str]:
        """What own code may read, without the weights in any format."""
        return [name for name in self.for_own_code() if not name.endswith(_OTHER_COPIES)]

    def own_classes(self) -> dict[str, str]:
        """`module.Class` or `OWNER/NAME--module.Class`, by the Auto class for which it stands in."""
        model, tokenizer = (self.parsed(name).get("auto_map") or {} for name in (CONFIG, TOKENIZER_CONFIG))
        if not isinstance(model, dict):
            raise InputError(f"The auto_map of its {CONFIG} is not a JSON object.")
        pair = tokenizer.get("AutoTokenizer") if isinstance(tokenizer, dict) else tokenizer
        classes = {use: each for use, each in model.items() if isinstance(each, str)}
        if isinstance(pair, list) and any(pair):  # A slow class and a fast one, which is preferred.
            classes["AutoTokenizer"] = str(pair[-1] or pair[0])
        return classes

    def _present(self, names: Iterable[object]) -> list[str]:
        normal = dict.fromkeys(str(PurePosixPath(name)) for name in names if isinstance(name, str))
        return [name for name in normal if name in self.names]
