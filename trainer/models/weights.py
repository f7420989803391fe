"""A model's tensors as transformers names them, whatever an adapter or an engine makes of the model later."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Whole tensors under their plain names, one at a time.
Weights = Iterator[tuple[str, Tensor]]


class Update(NamedTuple):
    """What an adapter has learned for one weight."""

    factors: tuple[str, ...]  # The names of its parameters.
    merge: Callable[..., Tensor]  # (the weight, *the factors) -> a new tensor


class PlainTensor(NamedTuple):
    """One entry of the plain model's state dict, and where the model in training has it."""

    like: Tensor  # On the meta device. A parameter is fp32, and a buffer keeps its type.
    held_as: str
    updates: Sequence[Update] = ()
    is_parameter: bool = True

    @property
    def parts(self) -> list[str]:
        """The names of the tensors that it is made of, in the order in which `merged` takes them."""
        return [self.held_as, *(name for update in self.updates for name in update.factors)]

    def merged(self, parts: Iterator[Tensor]) -> Tensor:
        values = next(parts).to(self.like.dtype)
        for update in self.updates:
            values = update.merge(values, *(next(parts).float() for _ in update.factors))
        return values


def plain_tensors(model: PreTrainedModel) -> dict[str, PlainTensor]:
    """The parameters and the persistent buffers. A tied weight appears once, under the name that is saved."""
    aliases = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[tensor].append(name)
    held_as, tied = tensor_names(model), getattr(model, "all_tied_weights_keys", {})
    plain = {}
    for tensor, names in aliases.items():
        is_parameter = isinstance(tensor, nn.Parameter)
        like = torch.empty(tensor.shape, dtype=torch.float32 if is_parameter else tensor.dtype, device="meta")
        plain[min(names, key=lambda name: name in tied)] = PlainTensor(like, held_as[tensor], (), is_parameter)
    return plain


def tensor_names(model: nn.Module) -> dict[Tensor, str]:
    """The name by which a network knows each parameter and buffer of its `model`."""
    return {tensor: name for name, tensor in (*model.named_parameters("model"), *model.named_buffers("model"))}


def tensor_at(module: nn.Module, name: str) -> Tensor:
    path, _, leaf = name.rpartition(".")
    tensor: Tensor = getattr(module.get_submodule(path), leaf)
    return tensor.data
