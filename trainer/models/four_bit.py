"""QLoRA's frozen base: projections held in bitsandbytes' 4-bit NormalFloat, with their scales quantized too."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class FourBitLinear(nn.Module):
    """Not bitsandbytes' `Linear4bit`. In evaluation mode, which a `Network` never leaves, that repacks its weight on
    some CPUs for a kernel that passes no gradient.
    """

    packed: Tensor
    state: Any

    def __init__(self, layer: nn.Linear | Conv1D, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.transposed, self.bias = isinstance(layer, Conv1D), layer.bias
        matrix = (layer.weight.data.T if self.transposed else layer.weight.data).to(device, torch.float32)
        packed, self.state = quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=True)
        self.register_buffer("packed", packed, persistent=False)
        self.shape = matrix.shape

    @property
    def weight(self) -> Tensor:
        """The values that training computed with, into which the export merges the adapter."""
        from bitsandbytes.functional import dequantize_4bit

        self.state.to(self.packed.device)
        matrix: Tensor = dequantize_4bit(self.packed, self.state).view(self.shape)
        return matrix.T if self.transposed else matrix

    def forward(self, states: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit  # type: ignore[attr-defined]

        self.state.to(self.packed.device)  # It is no buffer, so it does not follow an offloaded model.
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
        with torch.autocast(device, enabled=False):
            product: Tensor = matmul_4bit(states.to(dtype), self.packed, quant_state=self.state)
        return product if self.bias is None else product + self.bias.to(dtype)


def quantizable(body: nn.Module) -> list[tuple[str, nn.Module]]:
    """The frozen projections, by name. Stacked experts are no such layers, and routers stay exact."""
    layers = ((name, each) for name, each in body.named_modules() if type(each) in (nn.Linear, Conv1D))
    return [
        (name, layer)
        for name, layer in layers
        if not layer.weight.requires_grad and not {"gate", "router", "lora_A", "lora_B"}.intersection(name.split("."))
    ]


def quantize(body: nn.Module, device: torch.device) -> None:
    """One layer at a time is whole on the device."""
    for name in [name for name, _ in quantizable(body)]:
        layer = body.get_submodule(name)
        body.set_submodule(name, FourBitLinear(layer, device))
        del layer.weight  # An adapter still knows the layer, which would keep its whole weight in memory.
