"""The arithmetic that a model's work needs: no padding, no masked attention, no unread logits and no recomputation.

Experts that a token does not visit and a LoRA adapter's own products do not count either.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch

from kfp_rlhf.trainer.config.mixtures import TOP_K, stated
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.network import Network


class Cost(NamedTuple):
    """Multiplications in a forward pass. Each comes with an addition."""

    token: float  # For each token.
    target: float  # For each token that is predicted.
    pair: float  # For each token, and each that it attends to.

    @classmethod
    def of(cls, network: Network) -> Self:
        """Counts them for a network that no strategy has placed."""
        config = network.model.config.get_text_config()
        stacked = {weight for experts in experts_in(network) for weight in experts.parameters(recurse=False)}
        # Of a stack of experts, a token visits only a few.
        visited = [w.numel() * stated(config.to_dict(), TOP_K) / len(w) for w in stacked]
        dense = [w.numel() for w in network.projections() - stacked]
        head = network.model.get_output_embeddings().weight.numel() if isinstance(network, LanguageModel) else 0
        heads = getattr(config, "num_attention_heads", 0)
        width = heads and heads * network.head_width
        return cls(sum(dense + visited), head, 2 * width * config.num_hidden_layers)

    def forward(self, examples: Iterable[Example]) -> float:
        """The FLOPs of a forward pass. With a KV cache, writing a reply takes as many."""
        return 2 * sum(
            self.token * len(e) + self.target * e.targets + self.pair * len(e) * (len(e) + 1) / 2 for e in examples
        )

    def learning(self, examples: Iterable[Example], lora: bool) -> float:
        """A product's backward pass is two more: for its input, and for its weight unless that is frozen."""
        products = 2 if lora else 3
        return Cost(products * self.token, products * self.target, 3 * self.pair).forward(examples)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a large matrix product, over about a second."""
    side = 8192 if device.type == "cuda" else 1024
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        started = now(device)
        left @ right.T
        times.append(now(device) - started)
    return 2 * side**3 / min(times)


def now(device: torch.device) -> float:
    """The time once the device has done all that it was asked."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
