"""Mixture-of-experts fine-tuning: SFT, with the losses that keep the routers healthy."""

import functools
from pathlib import Path

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import MoeSettings
from kfp_rlhf.trainer.config.mixtures import UPCYCLED
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.models.experts import plan_routing, upcycle
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.openmoe.feedforward import limit_capacity
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.parallel import Loss
from kfp_rlhf.trainer.stages.sft import fine_tune, open_policy


def moe(job: Job[MoeSettings], folder: Path) -> Metrics:
    policy = open_policy(job)
    routing = plan_routing(policy.config, job.settings.num_experts, job.settings.top_k)
    if job.settings.capacity_factor and policy.config.model_type != "openmoe":
        raise InputError(f"capacity_factor is for OpenMoE, not for a {policy.config.model_type} model. Leave it unset.")

    def load(pretrained: Pretrained) -> LanguageModel:
        model = LanguageModel.load(pretrained)
        if job.settings.capacity_factor:
            limit_capacity(model, job.settings.capacity_factor)
            model.drops_tokens = True
        return LanguageModel(upcycle(model.model, routing)) if pretrained.config.model_type in UPCYCLED else model

    metrics, steps = fine_tune(job, policy, load, functools.partial(moe_loss, job.settings, routing.top_k), folder)
    visits = torch.tensor([step["expert_tokens"] for step in steps], dtype=torch.float64).sum(0)  # [layers, E]
    return metrics | routing._asdict() | {"expert_load": (visits / visits.sum(-1, keepdim=True)).tolist()}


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
