"""Mixture-of-experts fine-tuning: SFT, with the losses that keep the routers healthy."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import UPCYCLED, Metrics
from kfp_rlhf.trainer.config.stages.moe import MoeSettings
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.experts import Routing, plan_routing, upcycle
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.openmoe.feedforward import limit_capacity
from kfp_rlhf.trainer.parallel import Loss
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages.sft import Sft
from kfp_rlhf.trainer.stages.supervised import fit, open_model


def moe(job: Job[MoeSettings], folder: Path) -> Metrics:
    policy = require_causal(open_model(job))
    routing = plan_routing(policy.config, job.settings.num_experts, job.settings.top_k)
    job.settings.require_architecture(policy.config.model_type)

    fitted = fit(job, Moe(policy, job.settings, routing), folder, measure_start=True)
    fitted.learner.export(functools.partial(fitted.model.export, policy, folder / "model"))
    if policy.config.model_type not in UPCYCLED:
        fitted.learner.export_adapter(policy, folder)
    elif job.settings.lora_rank:
        log.info("No adapter is written: it would need the untrained mixture as its base, which no folder holds.")
    visits = torch.tensor([step["expert_tokens"] for step in fitted.steps], dtype=torch.float64).sum(0)  # [layers, E]
    return fitted.metrics | routing._asdict() | {"expert_load": (visits / visits.sum(-1, keepdim=True)).tolist()}


@dataclass(frozen=True)
class Moe(Sft):
    settings: MoeSettings
    routing: Routing

    def starting_model(self) -> LanguageModel:
        model = LanguageModel.load(self.policy)
        if self.settings.capacity_factor:
            limit_capacity(model, self.settings.capacity_factor)
            model.drops_tokens = True
        return LanguageModel(upcycle(model.model, self.routing)) if self.policy.config.model_type in UPCYCLED else model

    def loss(self, step: list[Example], device: torch.device) -> Loss[Example]:
        return moe_loss(self.settings, self.routing.top_k, step, device)


def moe_loss(settings: MoeSettings, top_k: int, step: list[Example], device: torch.device) -> Loss[Example]:
    targets, tokens = sum(example.targets for example in step), sum(map(len, step))

    def loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        output = model(pack(examples, device), output_router_logits=True)
        # The balance loss is a product of means, so only one for each sequence adds up over passes and ranks.
        sequences = output.router_logits.split([len(example) for example in examples], dim=1)
        terms = {
            "lm_loss": -output.logprobs.sum() / targets,
            "aux_loss": torch.stack([losses.balance_loss(logits, top_k) for logits in sequences]).sum() / len(step),
            "router_z_loss": losses.router_z_loss(output.router_logits).sum() / tokens,
            "z_loss": output.log_normalisers.square().sum() / targets,
            "expert_tokens": losses.expert_choices(output.router_logits, top_k).sum(1).long(),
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
