"""A reward model: a sequence classifier with one output."""

import functools
import math
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from kfp_rlhf.trainer.data.batch import Batch
from kfp_rlhf.trainer.errors import InputError, suggest
from kfp_rlhf.trainer.models.export import Export
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.vocabulary import ensure_distinct_pad
from kfp_rlhf.trainer.models.weights import Weights


class Calibration(NamedTuple):
    """Gives the training replies' scores mean 0 and deviation 1, so that a KL weight means the same every week."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        return cls(**getattr(config, "reward_calibration", {}))

    def apply(self, raw: float) -> float:
        return (raw - self.mean) / self.std


def require_scorable(pretrained: Pretrained) -> Pretrained:
    known = type(pretrained.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not known and not pretrained.brings(AutoModelForSequenceClassification):
        raise InputError(
            f"{pretrained.uri} is a {pretrained.config.model_type} model, for which transformers has no sequence "
            "classifier. Start the reward model from another model."
        )
    return pretrained


def scored_class(pretrained: Pretrained, label: str | None = None) -> int:
    """Which output of a trained model is the score. It refuses a model that has none."""
    if not pretrained.is_a("ForSequenceClassification"):
        raise InputError(f"{pretrained.uri} has no trained head, so it cannot score. Train one with `rlhf reward`.")
    classes: dict[str, int] = {name: index for index, name in pretrained.config.id2label.items()}
    if label is None and len(classes) > 2:
        raise InputError(
            f"{pretrained.uri} has the classes {', '.join(classes)}. Only `evaluate` takes it, with judge_label."
        )
    if label is not None and label not in classes:
        raise InputError(f"{pretrained.uri} has no class '{label}'. {suggest(label, classes)}")
    return len(classes) - 1 if label is None else classes[label]


class RewardModel(Network):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.scored = 0  # The output that is the score. Among several, it counts as its log-odds against the rest.
        for name, module in model.named_modules():
            if type(module) is nn.Linear and ("pooler" in name or not name.startswith(f"{model.base_model_prefix}.")):
                module.forward = functools.partial(in_fp32, module)  # type: ignore[method-assign]

    @classmethod
    def load(cls, pretrained: Pretrained, label: str | None = None) -> Self:
        """A trained one, or any other sequence classifier."""
        model = cls(pretrained.load(AutoModelForSequenceClassification)[0])
        model.scored = scored_class(pretrained, label)
        return model

    @classmethod
    def start_from(cls, pretrained: Pretrained) -> Self:
        """One to train. It gets a new head, unless it is a reward model already."""
        model, fresh = pretrained.load(AutoModelForSequenceClassification, new_head=True, num_labels=1)
        if "score.weight" in fresh:
            nn.init.normal_(model.score.weight, std=1 / math.sqrt(model.score.in_features + 1))
        return cls(model)

    @property
    def is_decoder(self) -> bool:
        return isinstance(getattr(self.model, "score", None), nn.Linear)

    def forward(self, batch: Batch) -> Tensor:
        """The raw score of each of the batch's S sequences. -> [S]"""
        with self.autocast():
            if self.is_decoder:
                logits: Tensor = self.model.score(self.hidden(batch).states[batch.ends])
            else:
                # An encoder looks both ways, so each reply gets its own copy of the prompt.
                rows = batch.padded()
                tokens = rows.tokens.masked_fill(~rows.mask, self.model.config.pad_token_id or 0)
                logits = self.model(tokens, attention_mask=rows.mask.long()).logits
        others = [index for index in range(logits.shape[1]) if index != self.scored]
        return logits[:, self.scored] - (logits[:, others].logsumexp(-1) if others else 0)

    def export(
        self, pretrained: Pretrained, calibration: Calibration, folder: Path, weights: Weights | None = None
    ) -> None:
        export, tokenizer, stop_ids = Export(self, weights), pretrained.tokenizer, pretrained.renderer.stop_ids
        export.skeleton.config.reward_calibration = calibration._asdict()
        if self.is_decoder and ensure_distinct_pad(export.skeleton, tokenizer, stop_ids):
            export.copy_embedding(stop_ids[0], tokenizer.pad_token_id)
        tokenizer.chat_template = pretrained.renderer.scoring_template()
        export.write(tokenizer, folder)


def in_fp32(head: nn.Linear, states: Tensor) -> Tensor:
    """In half precision, close scores would round into ties."""
    with torch.autocast(states.device.type, enabled=False):
        bias = None if head.bias is None else head.bias.float()
        return nn.functional.linear(states.float(), head.weight.float(), bias)
