"""FlashAttention's variable-length kernel, which torch has for half precision on Ampere and later GPUs."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# The kernel takes fewer key heads than query heads in every release. The later ones must be told of them.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Bounds(NamedTuple):
    """Where S sequences lie among the queries and among the keys."""

    queries: Tensor  # [S + 1], int32
    keys: Tensor  # [S + 1], int32
    most_queries: int
    most_keys: int


def has_flash_attention(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    takes_it = device.type == "cuda" and dtype.itemsize == 2 and head_width % 8 == 0 and head_width <= 256
    return takes_it and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, scale: float | None, reach: tuple[int, int]
) -> Tensor:
    """[Tq, H, D], [Tk, Hkv, D], [Tk, Hkv, D] -> [Tq, H, D]

    `reach` is how many keys a query sees before and after its own, where -1 is all. A sequence's last query is aligned
    with its last key.
    """
    options: dict[str, Any] = {"scale": scale, "window_size": reach, **_GROUPED}
    output: Tensor = varlen_attn(query, key, value, *bounds, **options)  # type: ignore[assignment]
    return output
