"""Gemini: weights live in sharded chunks, and a chunk is whole only while an operation uses it."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from colossalai.booster.plugin import GeminiPlugin
from colossalai.tensor.colo_tensor import INPALCE_MAPPING
from colossalai.tensor.param_op_hook import ColoParamOpHook
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kfp_rlhf.trainer.config import ModelSettings, StrategySpec, TrainSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.parallel.colossal.boosted import FIXED_SCALE, PRECISIONS, BoostedLearner, boost
from kfp_rlhf.trainer.parallel.learner import Learner
from kfp_rlhf.trainer.parallel.pieces import Piece
from kfp_rlhf.trainer.parallel.strategy import N, R, RunPass, Strategy, require_fit_for_gemini
from kfp_rlhf.trainer.parallel.world import World

_MEGA = 2**20


class Gemini(Strategy):
    fuses = False  # It must see each operation.

    def __init__(self, settings: ModelSettings, world: World, spec: StrategySpec) -> None:
        super().__init__(settings, world, spec)
        if self.dtype == torch.float32:  # From `auto`. The settings refuse it by name.
            self.dtype = torch.bfloat16
        self.plugins: list[Any] = []  # One that is collected destroys its process groups.

    def frozen(self, network: N) -> N:
        # Gemini shards only weights that ask for gradients. No pass here computes any.
        plugin = self._plugin(network.requires_grad_(), self.spec.offload or self.offload_frozen, master_weights=False)
        self._enter(network, boost(plugin, self, network)[0])
        return network

    def learner(self, network: Network, settings: TrainSettings) -> Learner:
        plugin = self._plugin(
            network, self.spec.offload, max_norm=settings.max_grad_norm or math.inf, enable_gradient_accumulation=True
        )
        learner = GeminiLearner(self, network, settings, plugin)
        self._enter(network, learner.wrapper)
        return learner

    def passes(self, network: Network) -> contextlib.AbstractContextManager[RunPass]:
        return self.in_lockstep(network, functools.partial(_through, self.wrappers[network]))

    @contextlib.contextmanager
    def whole(self, network: Network) -> Iterator[RunPass]:
        slots, weights = network.slots(), list(network.parameters())
        with torch.no_grad():
            # Gemini gathers a weight's chunk for any operation on it.
            copies = _through(self.wrappers[network], lambda: [weight.clone() for weight in weights])
            whole = dict(zip(map(id, weights), copies, strict=True))
            with network.substituting({slot: whole[id(weight)] for slot, weight in slots.items()}):
                yield operator.call

    def _enter(self, network: Network, wrapper: Any) -> None:
        wrapper.hooks.append(CopiesForViews())
        # Gemini caches what to free by an operation's number in its pass. Our passes differ in their number of
        # operations, so each rank would free other chunks, and then wait to gather one that the others still have.
        manager = wrapper.gemini_manager
        manager._get_layout_info = functools.partial(manager._get_layout_info.__wrapped__, manager)
        self.wrappers[network] = wrapper

    def _plugin(self, network: Network, offload: bool, **options: Any) -> Any:
        require_fit_for_gemini(network)
        self.world.group()
        # A model smaller than one chunk would not be sharded at all.
        size = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
        chunk = min(32, size / 32 / _MEGA)
        plugin = GeminiPlugin(
            precision=PRECISIONS[self.dtype],
            placement_policy="static",
            offload_param_frac=float(offload),
            offload_optim_frac=float(offload),
            pin_memory=offload and self.device.type == "cuda",
            min_chunk_size_m=chunk,
            search_range_m=chunk,
            enable_async_reduce=False,
            **FIXED_SCALE,
            **options,
        )
        self.plugins.append(plugin)
        return plugin


class GeminiLearner(BoostedLearner):
    precision_mixin = "mix_precision_mixin"

    def _accumulate(self, compute: Callable[[], dict[str, Tensor]], factor: float, last: bool) -> dict[str, Tensor]:
        metrics = _through(self.wrapper, compute)
        try:
            self._backward(metrics["loss"] * factor)
        except RuntimeError as error:
            if "ZERO DDP error" not in str(error.args[0]):
                raise
            raise InputError(
                "Gemini cannot train a model with weights that text never reaches. Set strategy to fsdp. "
                f"{error.args[-1]}"
            ) from None
        return metrics

    def _update(self, lr: float) -> float:
        norm = super()._update(lr)
        self.wrapper.chunk_manager.accumulating_grads = False  # After an overflow, it would add to that gradient.
        return norm

    def _masters(self) -> list[tuple[Piece, Tensor]]:
        optimizer, names = self.optimizer, {id(weight): name for name, weight in self.trained.items()}
        masters = []
        for number, key in optimizer.id_to_fake_params.items():
            weight, chunk = optimizer.id_to_real_params[number], optimizer.param_to_chunk16[key]
            begin, end = optimizer.param_to_range[key]  # Within this rank's shard of the chunk.
            start = chunk.shard_begin + begin - chunk.tensors_info[weight].offset
            masters.append((Piece(names[id(weight)], start, chunk.paired_chunk.payload[begin:end]), key))
        return masters

    def _refresh_copies(self) -> None:
        super()._refresh_copies()
        for chunk in self.optimizer.chunk16_set:
            chunk.optim_update()


def _through(wrapper: Any, compute: Callable[[], R]) -> R:
    """Runs one pass, and returns plain tensors. Gemini's own tensor class changes what operations in place do."""
    plain: R = tree_map_only(Tensor, _plain, wrapper(compute))
    return plain


def _plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.as_subclass(Tensor)


class CopiesForViews(ColoParamOpHook):  # type: ignore[misc]
    """Makes an operation give a copy where it would give a view of a weight, as DeBERTa's slice of its positions does.

    Gemini frees a weight as soon as an operation needs another, even if a view of it is still in use.
    """

    def rewrite_op(self, operation: Callable[..., Any]) -> Callable[..., Any]:
        # ColossalAI knows those that work in place by their identity, and replaces them.
        return operation if operation in INPALCE_MAPPING else functools.partial(_unshared, operation)

    def pre_forward(self, weights: list[Tensor]) -> None:
        """Gemini's own hook fetches and frees them."""

    post_forward = pre_backward = post_backward = pre_forward


def _unshared(operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = operation(*arguments, **options)
    storages = (each.untyped_storage().data_ptr() for each in arguments if isinstance(each, Tensor))
    is_view = isinstance(result, Tensor) and result.untyped_storage().data_ptr() in storages
    return result.clone() if is_view else result
