"""The reward model: score the chosen reply above the rejected one."""

import functools
from pathlib import Path
from statistics import fmean, pstdev

import torch
from torch import Tensor, nn

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.config import RewardSettings
from kfp_rlhf.trainer.console import progress
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.records import Metrics, Record, Unusable
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.data.samples import Comparison
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.loop import Step, Task, planned_tokens, train
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import Calibration, RewardModel, require_scorable
from kfp_rlhf.trainer.parallel import Strategy, strategy_for
from kfp_rlhf.trainer.rl.scoring import raw_scores
from kfp_rlhf.trainer.statistics import preference_metrics

_CALIBRATION_PAIRS = 256


def reward(job: Job[RewardSettings], folder: Path) -> Metrics:
    settings, strategy = job.settings, strategy_for(job.settings)
    pretrained = require_scorable(
        Pretrained(job.models["model"], settings.max_length, settings.chat_template, settings.added_tokens)
    )
    render = functools.partial(render_pair, pretrained.renderer)
    data = Dataset("training pairs", job.data.records("preferences", "train"), render).require_rows()
    heldout = Dataset("held-out pairs", job.data.records("preferences", "heldout"), render)

    torch.manual_seed(settings.seed)
    model = RewardModel.start_from(pretrained)
    model.make_trainable(settings, pretrained.new_tokens)
    model.freeze_bottom(settings.freeze_layer_ratio, embeddings=not pretrained.new_tokens)
    learner = strategy.learner(model, settings)
    strategy.expect(planned_tokens(settings, data, settings.batch_size))

    def update(step: Step[Comparison]) -> Metrics:
        def loss(model: nn.Module, pairs: list[Comparison]) -> dict[str, Tensor]:
            chosen, rejected = model(pack(pairs, strategy.device)).view(-1, 2).T
            terms = {"loss": losses.PAIRWISE[settings.loss_fn](chosen, rejected), "accuracy": chosen > rejected}
            return {name: term.sum() / len(step.samples) for name, term in terms.items()}

        figures = learner.backward(loss, step.samples)
        return figures | {"grad_norm": learner.step(step.lr), "tokens": sum(map(len, step.samples))}

    measure = functools.partial(heldout_metrics, model, heldout, strategy)
    task = Task(data, settings.batch_size, update, {"model": learner}, measure, settings.eval_interval)
    steps = train(job, task, strategy.world, folder)

    calibration = calibrate(model, data.sample(_CALIBRATION_PAIRS, settings.seed), strategy)
    metrics = measure() | {"calibration": calibration._asdict(), "steps": len(steps)}
    learner.export(functools.partial(model.export, pretrained, calibration, folder / "model"))
    return metrics | {"rows": {"train": data.counts(), "heldout": heldout.counts()}}


def render_pair(renderer: Renderer, record: Record) -> Comparison:
    pair = renderer.comparison(record["prompt"], [record[side][0]["content"] for side in ("chosen", "rejected")])
    if pair.replies[0] == pair.replies[1]:
        raise Unusable("identical_after_truncation")
    return pair


def calibrate(model: RewardModel, pairs: list[Comparison], strategy: Strategy) -> Calibration:
    scores = [score for pair in raw_scores(model, pairs, strategy) for score in pair]
    return Calibration(mean=fmean(scores), std=pstdev(scores) or 1.0)


def heldout_metrics(model: RewardModel, heldout: Dataset[Comparison], strategy: Strategy) -> Metrics:
    margins: list[float] = []
    length_margins: list[int] = []
    with progress("held-out pairs", len(heldout)) as advance:
        for block in heldout.blocks(128):
            margins += [chosen - rejected for chosen, rejected in raw_scores(model, block, strategy)]
            length_margins += [len(pair.replies[0]) - len(pair.replies[1]) for pair in block]
            advance(len(block))
    return preference_metrics(margins, length_margins)
