"""The layout of a safetensors file, for writing and reading one in parts. The library takes only whole files.

A file is the length of its header in 8 bytes, the header in JSON, and the tensors' bytes with no gaps. The first two
are its head.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

LENGTH_BYTES = 8
_METADATA = "__metadata__"
_TYPES = {  # In the order in which a file holds them. The widest come first, so that every tensor is aligned.
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class TensorHeader(NamedTuple):
    spans: dict[str, range]  # Each tensor's bytes, counted from the start of the file.
    metadata: dict[str, str]

    @classmethod
    def parse(cls, head: bytes) -> Self:
        """`head` is the file up to its first tensor."""
        entries = json.loads(head[LENGTH_BYTES:])
        metadata = entries.pop(_METADATA, {})
        offsets = {name: entry["data_offsets"] for name, entry in entries.items()}
        spans = {name: range(len(head) + start, len(head) + end) for name, (start, end) in offsets.items()}
        return cls(spans, metadata)


def head_size(start: bytes) -> int:
    """Where the tensors begin in a file that starts with these bytes."""
    return LENGTH_BYTES + int.from_bytes(start[:LENGTH_BYTES], "little")


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(LENGTH_BYTES)
        return start + file.read(head_size(start) - LENGTH_BYTES)


def head_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """The start of a file for tensors of these shapes and types."""
    entries: dict[str, object] = {_METADATA: metadata}
    end, order = 0, list(_TYPES)
    for name, tensor in sorted(tensors.items(), key=lambda item: (order.index(item[1].dtype), item[0])):
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def bytes_of(tensor: Tensor) -> memoryview:
    """A view of a contiguous tensor on the host."""
    return tensor.view(-1).view(torch.uint8).numpy().data
