"""The original's rule for dropping tokens. It makes a token's logits depend on the rest of its batch, so it is off."""

import math

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from kfp_rlhf.trainer.errors import InputError

_MIN_CAPACITY = 4


def within_capacity(experts: Tensor, num_experts: int, factor: float) -> Tensor:
    """Which choices their experts have room for. [T, k] -> [T, k]

    An expert queues all first choices in the tokens' order, then all second choices, and serves the head of its queue.
    """
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise InputError(
            "With a capacity_factor, which tokens are dropped depends on how a batch is shared out, so it works in one "
            "process only. Leave it unset, or use one process."
        )
    capacity = math.floor(factor * experts.numel() / num_experts)
    capacity = max(capacity + capacity % 2, _MIN_CAPACITY)
    queued = experts.T.reshape(-1, 1)  # [k T, 1]
    places = F.one_hot(queued[:, 0], num_experts).cumsum(0).gather(1, queued)  # From 1.
    return (places <= capacity).view(experts.T.shape).T
