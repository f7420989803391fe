"""Mixture-of-experts fine-tuning: SFT, with the losses that keep the routers healthy.

A layer's balance loss is E · Σ f·P over its E experts, which is `top_k` at an even load. f is the share of a sequence's
tokens that went to an expert, and P is that expert's mean probability.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.config.stages.moe import MoeSettings
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.experts import Routing, is_mixture, plan_routing
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.mixture import Mixture
from kfp_rlhf.trainer.models.openmoe.feedforward import limit_capacity
from kfp_rlhf.trainer.models.towers import language_class
from kfp_rlhf.trainer.models.upcycling import upcycle
from kfp_rlhf.trainer.parallel import Loss
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages.sft import Sft
from kfp_rlhf.trainer.stages.supervised import fit, open_model


def moe(job: Job[MoeSettings], folder: Path) -> Metrics:
    policy = require_causal(open_model(job))
    if policy.brings(language_class(policy.config)):
        raise InputError(f"The moe stage needs transformers' own code for {policy.uri}. Leave trust_remote_code off.")
    routing = plan_routing(policy.config, job.settings.num_experts, job.settings.top_k)
    job.settings.require_architecture(policy.config.model_type)
    is_dense = not is_mixture(policy.config)

    fitted = fit(job, Moe(policy, job.settings, routing if is_dense else None), folder, measure_start=True)
    fitted.learner.export(functools.partial(fitted.model.export, policy, folder / "model"))
    if not is_dense:
        fitted.learner.export_adapter(policy, folder)
    elif job.settings.lora_rank:
        log.info("No adapter is written: it would need the untrained mixture as its base, which no folder holds.")
    visits = torch.tensor([step["expert_tokens"] for step in fitted.steps], dtype=torch.float64).sum(0)  # [layers, E]
    return fitted.metrics | routing._asdict() | {"expert_load": (visits / visits.sum(-1, keepdim=True)).tolist()}


@dataclass(frozen=True)
class Moe(Sft):
    settings: MoeSettings
    upcycled: Routing | None  # What a dense model is turned into.

    def starting_model(self) -> Mixture:
        if self.upcycled:
            return Mixture(upcycle(LanguageModel.load(self.policy).model, self.upcycled))
        model = Mixture.load(self.policy)
        if self.settings.capacity_factor:
            limit_capacity(model, self.settings.capacity_factor)
            model.drops_tokens = True
        return model

    def loss(self, step: list[Example], device: torch.device) -> Loss[Example]:
        return moe_loss(self.settings, step, device)


def moe_loss(settings: MoeSettings, step: list[Example], device: torch.device) -> Loss[Example]:
    targets, tokens = sum(example.targets for example in step), sum(map(len, step))

    def loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        output, (visits, probabilities, logits) = cast(Mixture, model).routed(pack(examples, device))
        # The balance loss is a product of means, so only one for each sequence adds up over passes and ranks.
        lengths = [len(example) for example in examples]
        balances = map(losses.balance_loss, visits.split(lengths, dim=1), probabilities.split(lengths, dim=1))
        terms = {
            "lm_loss": -output.logprobs.sum() / targets,
            "aux_loss": torch.stack(list(balances)).sum() / len(step),
            "router_z_loss": visits.new_zeros(()) if logits is None else losses.router_z_loss(logits).sum() / tokens,
            "z_loss": output.log_normalisers.square().sum() / targets,
            "expert_tokens": visits.sum(1).long(),
        }
        smoothed = losses.smoothed_cross_entropy(output.logprobs, output.mean_logprobs, settings.label_smoothing)
        total = (
            smoothed.sum() / targets
            + settings.router_aux_loss_factor * terms["aux_loss"]
            + settings.router_z_loss_factor * terms["router_z_loss"]
            + settings.z_loss_factor * terms["z_loss"]
        )
        return {"loss": total, **terms}

    return loss
