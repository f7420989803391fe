"""Which files of a model's folder transformers reads, and what code it would run. Imports no torch."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

from wcmatch import glob

from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.store import MANIFEST, STARTED

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
MERGED_CONFIG = "merged_config.json"  # In an adapter that we wrote, the config.json of the model with it merged in.
_TOKENIZER_FILES = (
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *(TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "dict.txt", "*.model", "*.spm", "bpe.codes", "prophetnet.tokenizer"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
)
SMALL_FILES = (CONFIG, GENERATION_CONFIG, "*processor_config.json", "audio_tokenizer_config.json", *_TOKENIZER_FILES)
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

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        return cls(names, lambda name: (folder / name).read_bytes())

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
        """The configuration, the tokenizer, the chat templates and the processors' settings."""
        versions = self.parsed(CONFIG).get("configuration_files") or []
        versions = [*versions, *(self.parsed(TOKENIZER_CONFIG).get("fast_tokenizer_files") or [])]
        return [*glob.globfilter(self.names, SMALL_FILES, flags=glob.CASE | glob.DOTGLOB), *self._present(versions)]

    def of_the_tokenizer(self) -> list[str]:
        return list(glob.globfilter(self.names, _TOKENIZER_FILES, flags=glob.CASE | glob.DOTGLOB))

    def adapter_weights(self) -> str:
        if not (found := self._present(ADAPTER_WEIGHTS)):
            raise InputError(f"It is a PEFT adapter with no weights ({ADAPTER_WEIGHTS[0]}).")
        return found[0]

    def of_the_adapter(self) -> list[str]:
        return [ADAPTER_CONFIG, self.adapter_weights(), *self._present([MERGED_CONFIG]), *self.small()]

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


def adapted_config(base: dict[str, Any], adapter: ModelFiles) -> dict[str, Any]:
    """The config.json of a model with an adapter merged in. An adapter that classifies brings a head of its own."""
    if merged := adapter.parsed(MERGED_CONFIG):
        return merged
    if adapter.parsed(ADAPTER_CONFIG).get("task_type") != "SEQ_CLS":
        return base
    [name, *_] = base.get("architectures") or [""]
    config = base | {"architectures": [classifier_name(name)]}
    outputs = _head_outputs(adapter)
    if outputs and (name != classifier_name(name) or outputs != len(base.get("id2label") or range(2))):
        labels = {str(index): f"LABEL_{index}" for index in range(outputs)}
        config |= {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
        config = {key: value for key, value in config.items() if key not in ("num_labels", "problem_type")}
    return config


def classifier_name(model_class: str) -> str:
    return re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", model_class) + "ForSequenceClassification"


def _head_outputs(adapter: ModelFiles) -> int | None:
    if (name := adapter.adapter_weights()) != ADAPTER_WEIGHTS[0]:
        raise InputError(f"Its {name} is pickled. Give an adapter that classifies as safetensors.")
    content = adapter.read(name)
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    except ValueError:
        raise InputError(f"Its {name} is damaged.") from None
    heads = (key for key in header if re.search(r"\.(score|classifier|classifier\.out_proj)\.weight$", key))
    return next((int(header[key]["shape"][0]) for key in heads), None)
