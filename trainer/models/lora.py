"""LoRA, through peft. The mixtures that run as grouped products have factors of their own for each expert."""

import contextlib
import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kfp_rlhf.trainer.models.grouped import MATRICES, LowRank, experts_in
from kfp_rlhf.trainer.models.token_rows import TokenRows
from kfp_rlhf.trainer.models.weights import PlainTensor, Update, tensor_names

_NAME = "default"  # What peft calls a model's only adapter.


class Adapter:
    """Adapts every projection of a model's body in place, experts included. Of the tables, only `tokens` learn."""

    def __init__(self, model: PreTrainedModel, rank: int, alpha: float | None, tokens: Collection[int]) -> None:
        from peft import LoraConfig, get_peft_model  # Slow to import, and most runs do without.

        before = tensor_names(model)
        names = {module: name for name, module in model.named_modules()}
        body = list(model.base_model.modules())
        tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
        routers = [module for module in names if type(module).__name__.endswith("Router")]
        whole = [m for m in names if m in routers or "pooler" in names[m] or (m not in body and m not in tables)]
        self.heads_and_routers = [weight for module in whole for weight in module.parameters(recurse=False)]

        # peft adds an expert's factors to its matrix in every pass, which costs as much as training the matrix.
        self._stacks = [(experts, name) for experts in experts_in(model) for name in MATRICES]
        stacked = [name for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name]
        alpha = alpha or 2 * rank
        config = LoraConfig(
            r=rank,
            lora_alpha=alpha,
            target_modules=[names[m] for m in body if isinstance(m, nn.Linear | Conv1D) and m not in whole],
            target_parameters=[] if self._stacks else stacked,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in body),
        )
        with warnings.catch_warnings(action="ignore"):
            self._peft = get_peft_model(model, config)
        self._factors = [LowRank(experts.get_parameter(name).shape, rank, alpha) for experts, name in self._stacks]
        for (experts, name), factors in zip(self._stacks, self._factors, strict=True):
            experts.add_module(f"{name}_lora", factors)
        tied = {table.weight: [each for each in tables if each.weight is table.weight] for table in tables if tokens}
        self._rows = [TokenRows(sharing, tokens) for sharing in tied.values()]

        after = tensor_names(model)
        self._renamed = {name: after[tensor] for tensor, name in before.items()}
        self._updates: dict[str, list[Update]] = defaultdict(list)
        replaced = [(weight, [rows.rows], rows.merged) for weight, rows in zip(tied, self._rows, strict=True)]
        for weight, parameters, merge in (*replaced, *self._learned(model)):
            self._updates[before[weight]].append(Update(tuple(after[each] for each in parameters), merge))

    def adapted(self, tensor: PlainTensor) -> PlainTensor:
        """Where a tensor of the plain model is now, and what to merge into it."""
        return tensor._replace(held_as=self._renamed[tensor.held_as], updates=self._updates[tensor.held_as])

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        with self._peft.disable_adapter(), contextlib.ExitStack() as stack:
            parts: list[LowRank | TokenRows] = [*self._factors, *self._rows]
            for part in parts:
                stack.callback(setattr, part, "enabled", part.enabled)
                part.enabled = False
            yield

    def _learned(self, model: PreTrainedModel) -> Iterator[tuple[Tensor, list[Tensor], Callable[..., Tensor]]]:
        """Each adapted weight, the adapter's parameters for it, and the function that merges their values."""
        from peft.tuners.lora import LoraLayer, ParamWrapper

        for (experts, name), factors in zip(self._stacks, self._factors, strict=True):
            merge = functools.partial(torch.baddbmm, alpha=factors.scale)
            yield experts.get_parameter(name), [factors.b, factors.a], merge
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
                pair = [layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight]
                yield weight, pair, functools.partial(_with_product, layer)


def _with_product(layer: Any, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """peft knows how each kind of layer lays out its factors. A copy of the layer gets whole ones, not shards."""
    whole = copy.copy(layer)
    factors = {"lora_A": {_NAME: SimpleNamespace(weight=a)}, "lora_B": {_NAME: SimpleNamespace(weight=b)}}
    vars(whole).update(factors, get_param=lambda: weight)
    product: Tensor = whole.get_delta_weight(_NAME)
    return product.add_(weight).contiguous()
