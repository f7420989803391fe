"""The gap between an external engine's log-probabilities and the trainer's: its size, its limit and its correction."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.errors import InputError, NotFinite
from kfp_rlhf.trainer.generation.sampler import Reply

# Rounding leaves a mean gap of hundredths of a nat, and wrong weights leave one of several nats.
_MAX_MEAN_GAP = 0.5


def importance_weights(reply: Reply, cap: float) -> Tensor:
    """The weight of each token's policy loss. It is 1 where the trainer's own model drew the token. -> [L]"""
    if not reply.engine_logprobs:
        return torch.ones(len(reply.ids))
    return losses.truncated_importance_ratio(torch.tensor(reply.logprobs), torch.tensor(reply.engine_logprobs), cap)


def gap_metrics(replies: Sequence[Reply], cap: float | None = None) -> Metrics:
    """The gap in nats a token, and the share of tokens whose ratio is above `cap`. The built-in sampler has neither."""
    pairs = (zip(reply.logprobs, reply.engine_logprobs, strict=True) for reply in replies if reply.engine_logprobs)
    if not (log_ratios := [ours - theirs for ours, theirs in itertools.chain(*pairs)]):
        return {}
    metrics = {"engine_gap": fmean(map(abs, log_ratios)), "engine_gap_max": max(map(abs, log_ratios))}
    if cap is not None:
        metrics["truncated_fraction"] = fmean(log_ratio > math.log(cap) for log_ratio in log_ratios)
    return metrics


def require_same_model(replies: Sequence[Reply], temperature: float) -> None:
    """An engine may skip a weight that it does not recognise, and then samples from another model without failing."""
    gap = gap_metrics(replies).get("engine_gap", 0.0)
    if not math.isfinite(gap):
        raise NotFinite("The model's logits are not finite.")
    if gap * min(temperature, 1.0) > _MAX_MEAN_GAP:  # A low temperature magnifies rounding.
        raise InputError(
            f"The rollout engine's log-probabilities are {gap:.3g} nats a token from the trainer's, which is too far "
            "for rounding: it does not compute this model as transformers does. Leave rollout_engine out."
        )
