"""LoRA, through peft."""

import contextlib
import warnings
from collections.abc import Collection

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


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

        config = LoraConfig(
            r=rank,
            lora_alpha=alpha or 2 * rank,
            target_modules=[names[m] for m in body if isinstance(m, nn.Linear | Conv1D) and m not in whole],
            target_parameters=[name for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name],
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in body),
            trainable_token_indices={names[table]: sorted(new_tokens) for table in tables} if new_tokens else None,
        )
        with warnings.catch_warnings(action="ignore"):
            self._peft = get_peft_model(model, config)

    def train_heads_and_routers(self) -> None:
        """They are small, and often new, so they train whole."""
        for parameter in self._whole:
            parameter.requires_grad_(True)

    def disabled(self) -> contextlib.AbstractContextManager[None]:
        context: contextlib.AbstractContextManager[None] = self._peft.disable_adapter()
        return context

    def merge(self) -> PreTrainedModel:
        with warnings.catch_warnings(action="ignore"):
            return self._peft.merge_and_unload()


def _is_router(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Router")
