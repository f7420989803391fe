"""Supervised fine-tuning: imitate the assistant's turns."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer.config import SftSettings
from kfp_rlhf.trainer.console import progress
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.records import Metrics, Record
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.loop import Step, Task, planned_tokens, train
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.vocabulary import ready_control_tokens
from kfp_rlhf.trainer.parallel import Loss, Strategy, strategy_for
from kfp_rlhf.trainer.rl import scoring


def sft(job: Job[SftSettings], folder: Path) -> Metrics:
    return fine_tune(job, open_policy(job), LanguageModel.load, cross_entropy, folder)[0]


def cross_entropy(step: list[Example], device: torch.device) -> Loss[Example]:
    """The mean over all of a step's targets, however the step is cut into passes."""
    targets = sum(example.targets for example in step)

    def loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        return {"loss": -model(pack(examples, device)).logprobs.sum() / targets}

    return loss


def open_policy(job: Job[SftSettings]) -> Pretrained:
    settings = job.settings
    return require_causal(
        Pretrained(job.models["model"], settings.max_length, settings.chat_template, settings.added_tokens)
    )


def fine_tune(
    job: Job[SftSettings],
    pretrained: Pretrained,
    load: Callable[[Pretrained], LanguageModel],
    loss_for: Callable[[list[Example], torch.device], Loss[Example]],
    folder: Path,
) -> tuple[Metrics, list[Metrics]]:
    """Returns the final figures, and each step's. The MoE stage differs only in its model and its loss."""
    settings, strategy = job.settings, strategy_for(job.settings)

    def render(record: Record) -> Example:
        return pretrained.renderer.example(record["messages"], settings.train_on)

    data = Dataset("training conversations", job.data.records("instructions", "train"), render).require_rows()
    heldout = Dataset("held-out conversations", job.data.records("instructions", "heldout"), render)

    torch.manual_seed(settings.seed)
    with strategy.loading():
        model = load(pretrained)
    control_tokens = pretrained.renderer.template_ids() if settings.lora_control_tokens else ()
    model.make_trainable(settings, {*pretrained.new_tokens, *ready_control_tokens(model.model, control_tokens)})
    learner = strategy.learner(model, settings)
    strategy.expect(planned_tokens(settings, data, settings.batch_size))

    def update(step: Step[Example]) -> Metrics:
        figures = learner.backward(loss_for(step.samples, strategy.device), step.samples)
        return figures | {"grad_norm": learner.step(step.lr), "tokens": sum(map(len, step.samples))}

    measure = functools.partial(heldout_loss, model, heldout, strategy)
    before = measure()["heldout_loss"]
    task = Task(data, settings.batch_size, update, {"model": learner}, measure, settings.eval_interval)
    steps = train(job, task, strategy.world, folder)
    metrics = {"heldout_loss_before": before, **measure(), "steps": len(steps)}
    learner.export(functools.partial(model.export, pretrained, folder / "model"))
    return metrics | {"rows": {"train": data.counts(), "heldout": heldout.counts()}}, steps


def heldout_loss(model: LanguageModel, heldout: Dataset[Example], strategy: Strategy) -> Metrics:
    """Nats a target token."""
    nats, targets = 0.0, 0
    with progress("held-out loss", len(heldout)) as advance:
        for block in heldout.blocks(256):
            logprobs = torch.cat(scoring.logprobs(model, block, strategy))
            nats, targets = nats - logprobs.double().sum().item(), targets + len(logprobs)
            advance(len(block))
    return {"heldout_loss": nats / targets if targets else None}
