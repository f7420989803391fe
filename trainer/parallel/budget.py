"""How much a device's memory holds: the tokens of a pass, its logits, and whole weights for a rollout."""

import torch

from kfp_rlhf.trainer.config import Sharding
from kfp_rlhf.trainer.config.common import MICRO_BATCH_TOKENS
from kfp_rlhf.trainer.models.four_bit import FourBitLinear
from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.network import Network

# A container's limit is not the host's free memory, and larger passes gain a CPU next to nothing.
_HOST_BYTES = 1.8e9
_ACTIVATION_SHARE = 0.75  # Of the free memory. The logits get the rest.
_BYTES_IN_PASSING = 8  # A weight and its gradient in half precision, and that gradient in fp32.
_BYTES_A_WIDTH_IN_FP32 = 9
_TOKEN_STEP = 512
_MOST_TOKENS = {"cpu": 2048, "cuda": 16384}  # Larger passes are expected to gain little.


def free_bytes(device: torch.device) -> float:
    """What a process may still take."""
    if device.type != "cuda":
        return _HOST_BYTES
    free, total = torch.cuda.mem_get_info(device)
    most = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return most - torch.cuda.memory_allocated(device)


def gradient_bytes(network: Network, sharding: Sharding, ranks: int) -> float:
    """What training adds on the device: the gradients, and the rounded copies that autocast makes of whole weights."""
    weights = [w for w in network.parameters() if network.learns and w.requires_grad and w.device == network.device]
    gradients = sum(w.numel() * w.itemsize for w in weights) / (ranks if sharding >= Sharding.GRADIENTS else 1)
    rounded = sum(w.numel() for w in weights if w.dtype != network.compute_dtype and sharding < Sharding.WEIGHTS)
    return gradients + rounded * network.compute_dtype.itemsize


def passing_bytes(network: Network, sharding: Sharding) -> float:
    """What a network brings to the device only while it runs: weights from elsewhere, and gradients on their way."""
    sizes = [weight.numel() for weight in network.parameters()]
    if sharding == Sharding.WEIGHTS:  # The embeddings, the head and two blocks are whole.
        blocks = [sum(weight.numel() for weight in block.parameters()) for block in network.blocks()]
        return _BYTES_IN_PASSING * (sum(sizes) - sum(blocks) + 2 * max(blocks))
    if network.offloaded:
        return sum(weight.nbytes for weight in network.parameters())
    return _BYTES_IN_PASSING * max(sizes) * network.learns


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
    config, projections = network.model.config.get_text_config(), network.projections()
    # An adapter's factors read what their projection reads, and leave little more to keep.
    shapes = [w.shape for name, w in network.named_parameters() if w in projections and ".lora_" not in name]
    shapes += [layer.shape for layer in network.modules() if isinstance(layer, FourBitLinear)]
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    visited = int(torch.tensor(top_k or 1).max())  # Some list it by layer.
    widths = sum(sum(shape[-2:]) * (visited if len(shape) == 3 else 1) for shape in shapes)
    # Norms, activations and casts keep tensors too, some in fp32. A block that is fused whole recomputes most.
    size, blocks = network.compute_dtype.itemsize, network.blocks() if network.packed else []
    norms = sum(type(each).__name__.endswith("Norm") for block in blocks for each in block.children())
    widths += max(0, norms - 2 * config.num_hidden_layers) * config.hidden_size  # Gemma has up to eight in a block.
    whole: float = widths * (1 + size if network.fused and not experts_in(network) else 3 + 1.5 * size)
    if not experts_in(network):  # Experts that transformers runs itself compute in fp32.
        stacks = (weight for block in blocks for weight in block.parameters() if weight.ndim == 3)
        whole += _BYTES_A_WIDTH_IN_FP32 * visited * sum(sum(weight.shape[1:]) for weight in stacks)
    block: float = whole / config.num_hidden_layers
    if not network.learns:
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
