"""What policies, reward models and critics share: a transformers model that takes packed batches."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kfp_rlhf.trainer.config import TrainSettings
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import Batch, Padded, Segment, Shared, pack, spread
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.attention import MOST_FLASH_WIDTH, Attend, SegmentAttention, VarlenAttention, is_packed
from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.longrope import RowFrequencies, original_context
from kfp_rlhf.trainer.models.lora import Adapter
from kfp_rlhf.trainer.models.towers import text_body, tower_weights
from kfp_rlhf.trainer.models.weights import Weights, plain_tensors, tensor_at

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Network(nn.Module):
    """Never leaves evaluation mode, so no architecture's dropout or router noise is ever on."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.packed: bool = is_packed(model.config)
        self.takes_flash_kernel = all(map(_takes_flash_kernel, text_body(model).modules()))
        # Where experts have a capacity, each copy of a shared token takes up some of it.
        self.drops_tokens = bool(getattr(model.config, "capacity_factor", None))
        self.recomputes = False  # Whether the backward pass computes each block again.
        # These six are the strategy's to set.
        self.device = torch.device("cpu")
        self.compute_dtype = torch.float32
        self.offloaded = False  # Whether it waits in host memory between uses.
        self.learns = False
        self.fused = False
        self.logit_bytes = 0.0  # The memory that a pass has for its logits, where that is known.
        self.adapter: Adapter | None = None
        self.four_bit = False  # Whether its frozen projections are to be quantized when it is placed.
        self.asked_export_dtype: torch.dtype | None = None
        limit = None if self.packed else original_context(model.config)
        self.longrope = RowFrequencies(text_body(model), limit) if limit else None
        self.plain = plain_tensors(model)  # Noted now, before an adapter renames them or an engine cuts them.
        self.eval()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def hidden(self, batch: Batch) -> Tensor:
        """The last hidden state of every token, whether the architecture runs packed or padded. -> [T, d]"""
        if self.packed:
            tokens, positions, segments, origin = self.shared(batch)
            output = self.body(tokens[None], positions[None], self.packed_attention(segments))
            return spread(output.last_hidden_state[0], origin)
        rows = batch.padded()
        states: Tensor = self.run_padded(text_body(self.model), rows).last_hidden_state
        return states.flatten(0, 1)[rows.origin]

    def run_padded(self, part: nn.Module, rows: Padded) -> Any:
        """The output of the model, or of its body."""
        if self.longrope:
            self.longrope.expect(rows.mask)
        return part(input_ids=rows.tokens, attention_mask=rows.mask.long(), use_cache=False)

    def shared(self, batch: Batch) -> Shared:
        return (dataclasses.replace(batch, opening=0) if self.drops_tokens else batch).shared()

    @property
    def head_width(self) -> int:
        config = self.model.config.get_text_config()
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def has_flash_attention(self) -> bool:
        """Torch has FlashAttention's variable-length kernel for half precision on Ampere and later GPUs."""
        is_half_on_a_gpu = self.device.type == "cuda" and self.compute_dtype.itemsize == 2
        fits = is_half_on_a_gpu and self.head_width % 8 == 0 and self.head_width <= MOST_FLASH_WIDTH
        return fits and torch.cuda.get_device_capability(self.device) >= (8, 0)

    def packed_attention(self, segments: Sequence[Segment]) -> Attend:
        """Causal attention for a packed batch, in the fastest way that the device has."""
        if self.has_flash_attention and self.takes_flash_kernel:
            return VarlenAttention(segments, self.device)
        return SegmentAttention(segments)

    def body(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Any:
        """A packed architecture's output for tokens [B, T], with the caller's attention."""
        return text_body(self.model)(tokens, position_ids=positions, attend=attend, use_cache=False)

    def idle(self) -> None:
        """The least pass that touches every weight, for a rank that others need to take part."""
        self(pack([Example.of([0], [0])], self.device))

    def make_trainable(self, settings: TrainSettings, tokens: Collection[int] = (), adapter_only: bool = False) -> None:
        """Under LoRA the embeddings and a language model's head are frozen, but for the rows of `tokens`."""
        self.four_bit, self.asked_export_dtype = bool(settings.load_in_4bit), DTYPES.get(settings.export_dtype or "")
        for weight in tower_weights(self.model):
            weight.requires_grad_(False)
        if settings.lora_rank:
            rank, alpha, targets = settings.lora_rank, settings.lora_alpha, settings.lora_target_modules
            self.adapter = Adapter(self.model, rank, alpha, tokens, targets, trains_whole=not adapter_only)
            self.plain = {name: self.adapter.adapted(tensor) for name, tensor in self.plain.items()}
            self.eval()
        if settings.gradient_checkpointing:
            self.recomputes = True
            # Transformers' own switch works only in training mode.
            for block in self.blocks():
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def freeze_bottom(self, ratio: float, embeddings: bool) -> None:
        frozen = self.blocks()[: int(len(self.blocks()) * ratio)] if ratio else []
        if frozen and embeddings:
            frozen += [module for module in self.model.modules() if isinstance(module, nn.Embedding)]
        for module in frozen:
            module.requires_grad_(False)

    def blocks(self) -> list[nn.Module]:
        depth = self.model.config.get_text_config().num_hidden_layers
        for module in text_body(self.model).modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth:
                return list(module)
        raise InputError(
            f"A {self.model.config.model_type} model has no separate blocks to shard, freeze or recompute."
        )

    def projections(self) -> set[Tensor]:
        """The body's matrices, which are used only in the type that is computed in."""
        dense = {module.weight for module in self.model.base_model.modules() if isinstance(module, nn.Linear | Conv1D)}
        return dense | {weight for experts in experts_in(self) for weight in experts.parameters(recurse=False)}

    @contextlib.contextmanager
    def substituting(self, values: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
        """Use other values for some modules' weights, in passes without gradients."""
        with contextlib.ExitStack() as stack:
            for (module, name), substitute in values.items():
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, nn.Parameter(substitute, requires_grad=False))
            yield

    def slots(self) -> dict[tuple[nn.Module, str], Tensor]:
        """Each weight by its module and its name there. A tied one has several such places."""
        return {(module, name): w for module in self.modules() for name, w in module.named_parameters(recurse=False)}

    @property
    def export_dtype(self) -> torch.dtype:
        return self.asked_export_dtype or self.compute_dtype

    def stored_type(self, name: str) -> torch.dtype:
        """The type in which the export holds a plain tensor. Some stay in fp32, as transformers would load them."""
        tensor, exact = self.plain[name], self.model._get_dtype_plan(self.export_dtype)
        is_exact = any(re.search(pattern.replace("*", ".*"), name) for pattern in exact)
        return self.export_dtype if tensor.is_parameter and not is_exact else tensor.like.dtype

    def without_adapter(self) -> contextlib.AbstractContextManager[None]:
        return self.adapter.disabled() if self.adapter else contextlib.nullcontext()

    def whole_weights(self) -> Weights:
        """`Learner.whole_weights`, for a network that no engine has cut."""
        for name, tensor in self.plain.items():
            yield name, tensor.merged(tensor_at(self, part).cpu() for part in tensor.parts)


def _takes_flash_kernel(module: nn.Module) -> bool:
    """In training, torch's kernel has no soft cap and no sinks. Gemma 4's widest heads are too wide for it."""
    is_plain = not getattr(module, "attn_logit_softcapping", None) and not hasattr(module, "sinks")
    return is_plain and getattr(module, "head_dim", 0) <= MOST_FLASH_WIDTH
