"""How much a device's memory holds: the tokens of a pass, its logits, and whole weights for a rollout."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kfp_rlhf.trainer.config.common import MICRO_BATCH_TOKENS
from kfp_rlhf.trainer.models.network import Network

# A container's limit is not the host's free memory, and larger passes gain a CPU next to nothing.
_HOST_BYTES = 1.8e9
_ACTIVATION_SHARE = 0.75  # Of the free memory. The logits get the rest.
_TOKEN_STEP = 512
_MOST_TOKENS = {"cpu": 2048, "cuda": 16384}  # Matrix products get no faster beyond these.


def free_bytes(device: torch.device, trained: Iterable[Tensor] = (), shards: int = 1) -> float:
    """What a process may still take, once its share of the `trained` weights have gradients and rounded copies."""
    if device.type != "cuda":
        return _HOST_BYTES
    free, total = torch.cuda.mem_get_info(device)
    most = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return most - torch.cuda.memory_allocated(device) - 8 * sum(weight.numel() for weight in trained) / shards


def micro_batch_tokens(network: Network, free: float) -> int:
    """The most tokens whose activations fit."""
    # What other architectures keep is not known, and which tokens an expert drops must not depend on the device.
    if not network.packed or network.drops_tokens:
        return MICRO_BATCH_TOKENS
    tokens = int(_ACTIVATION_SHARE * free / activation_bytes(network)) // _TOKEN_STEP * _TOKEN_STEP
    return min(max(tokens, _TOKEN_STEP), _MOST_TOKENS[network.device.type])


def logit_bytes(network: Network, free: float, tokens: int) -> float:
    """The memory that is left for logits beside a pass of this many tokens."""
    if not network.packed:
        return 0
    return min((1 - _ACTIVATION_SHARE) * free, free - tokens * activation_bytes(network))


def activation_bytes(network: Network) -> float:
    """A bound on what a packed pass holds for each token, from the widths that go in and out of its projections."""
    config, projections = network.model.config, network.projections()
    # An adapter's factors read what their projection reads, and leave little more to keep.
    shapes = [w.shape for name, w in network.named_parameters() if w in projections and ".lora_" not in name]
    widths = sum(sum(shape[-2:]) * (config.num_experts_per_tok if len(shape) == 3 else 1) for shape in shapes)
    # Norms, activations and casts keep tensors too, some in fp32. Fused blocks recompute most of those.
    size = network.compute_dtype.itemsize
    whole: float = widths * (1 + size if network.fused else 3 + 1.5 * size)
    block: float = whole / config.num_hidden_layers
    if not any(weight.requires_grad for weight in network.parameters()):
        return block
    if network.recomputes:  # Each block's input stays, and one block has its activations and their gradients.
        return 2 * block + 4 * int(config.hidden_size * config.num_hidden_layers)
    return block + whole


def rollout_bytes(network: Network, tokens: int) -> float:
    """Whole weights in the type that is computed in, and a KV cache of this many tokens."""
    config = network.model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 0)
    cached: int = heads and 2 * tokens * config.num_hidden_layers * heads * network.head_width
    return (sum(weight.numel() for weight in network.parameters()) + cached) * network.compute_dtype.itemsize
