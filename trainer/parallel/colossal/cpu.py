"""Lets ColossalAI train on a machine with no accelerator: `cpu:0` plays the GPU, and `cpu` the host."""

import contextlib
from typing import Any

import torch
from colossalai.accelerator import CpuAccelerator, set_accelerator
from colossalai.zero.gemini.chunk import Chunk, ChunkManager

_DEVICE = torch.device("cpu", 0)


class _Immediate:
    """A stream or an event. A CPU's work is done by the time that anyone asks."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


class _Accelerator(CpuAccelerator):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._name = "cuda"

    def get_current_device(self) -> torch.device:
        return _DEVICE

    def device_count(self) -> int:
        return 1

    def synchronize(self, device: Any = None) -> None:
        pass

    def stream(self, stream: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def current_stream(self, *arguments: Any, **options: Any) -> _Immediate:
        return _Immediate()

    Stream = Event = current_stream


class _SeenAsCuda:
    """Gemini tells the device from the host by its `type`."""

    type = "cuda"

    def __eq__(self, other: object) -> bool:
        return other == _DEVICE


def _seen(device: Any) -> Any:
    return _SeenAsCuda() if device == _DEVICE else device


def stand_in_for_a_gpu() -> None:
    set_accelerator(_Accelerator())
    shard_move, close_chunk, move_chunk = Chunk.shard_move, Chunk.close_chunk, ChunkManager.move_chunk

    def close(chunk: Any) -> None:
        device, chunk.shard_device = chunk.shard_device, _seen(chunk.shard_device)
        close_chunk(chunk)
        chunk.shard_device = device

    Chunk.close_chunk = close
    Chunk.shard_move = lambda chunk, device, *rest, **options: shard_move(chunk, _seen(device), *rest, **options)
    ChunkManager.move_chunk = lambda manager, chunk, device, **options: move_chunk(
        manager, chunk, _seen(device), **options
    )
