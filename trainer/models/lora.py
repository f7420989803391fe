"""LoRA, through peft. The mixtures that run as grouped products have factors of their own for each expert."""

import contextlib
import warnings
from collections.abc import Collection, Iterator

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kfp_rlhf.trainer.models.grouped import MATRICES, LowRank, experts_in


class Adapter:
    """Adapts every projection of a model's body in place, experts included. Of the rest, only new tokens learn."""

    def __init__(self, model: PreTrainedModel, rank: int, alpha: float | None, new_tokens: Collection[int]) -> None:
        from peft import LoraConfig, get_peft_model  # Slow to import, and most runs do without.

        names = {module: name for name, module in model.named_modules()}
        body = list(model.base_model.modules())
        tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
        whole = [m for m in names if _is_router(m) or "pooler" in names[m] or (m not in body and m not in tables)]
        self._whole = [parameter for module in whole for parameter in module.parameters(recurse=False)]
        if len(tables) == 2 and tables[0].weight is tables[1].weight:
            tables.pop()  # peft follows the tie.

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
            trainable_token_indices={names[table]: sorted(new_tokens) for table in tables} if new_tokens else None,
        )
        with warnings.catch_warnings(action="ignore"):
            self._peft = get_peft_model(model, config)
        self._factors = [LowRank(experts.get_parameter(name).shape, rank, alpha) for experts, name in self._stacks]
        for (experts, name), factors in zip(self._stacks, self._factors, strict=True):
            experts.add_module(f"{name}_lora", factors)

    def train_heads_and_routers(self) -> None:
        """They are small, and often new, so they train whole."""
        for parameter in self._whole:
            parameter.requires_grad_(True)

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        with self._peft.disable_adapter(), contextlib.ExitStack() as stack:
            for factors in self._factors:
                stack.callback(setattr, factors, "enabled", factors.enabled)
                factors.enabled = False
            yield

    def merge(self) -> PreTrainedModel:
        for (experts, name), factors in zip(self._stacks, self._factors, strict=True):
            experts.get_parameter(name).data.baddbmm_(factors.b.data, factors.a.data, alpha=factors.scale)
            delattr(experts, f"{name}_lora")
        with warnings.catch_warnings(action="ignore"):
            return self._peft.merge_and_unload()


def _is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")
