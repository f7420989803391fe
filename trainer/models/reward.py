"""A reward model: a sequence classifier with one output."""

import math
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification, PreTrainedConfig

from kfp_rlhf.trainer.data.batch import Batch
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.export import export
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.vocabulary import ensure_distinct_pad


class Calibration(NamedTuple):
    """Gives the training replies' scores mean 0 and deviation 1, so that a KL weight means the same every week."""

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        return cls(**getattr(config, "reward_calibration", {}))

    def __call__(self, raw: float) -> float:
        return (raw - self.mean) / self.std


def require_scorable(pretrained: Pretrained) -> Pretrained:
    if type(pretrained.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{pretrained.uri} is a {pretrained.config.model_type} model, for which transformers has no sequence "
            "classifier. Start the reward model from another model."
        )
    return pretrained


def require_trained_head(pretrained: Pretrained) -> Pretrained:
    if not pretrained.is_a("ForSequenceClassification"):
        raise InputError(f"{pretrained.uri} has no trained head, so it cannot score. Train one with `rlhf reward`.")
    if pretrained.config.num_labels > 2:
        raise InputError(f"{pretrained.uri} has {pretrained.config.num_labels} classes. A score needs one or two.")
    return pretrained


class RewardModel(Network):
    @classmethod
    def load(cls, pretrained: Pretrained) -> Self:
        """A trained one. The score of a two-class classifier is the log-odds of its second class."""
        return cls(pretrained.load(AutoModelForSequenceClassification)[0])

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
        if self.is_decoder:
            with self.autocast():
                states = self.hidden(batch).states[batch.ends]
            logits: Tensor = self.model.score(states.float())  # In fp32, or close scores would round into ties.
        else:
            # An encoder looks both ways, so each reply gets its own copy of the prompt.
            rows = batch.padded()
            tokens = rows.tokens.masked_fill(~rows.mask, self.model.config.pad_token_id or 0)
            with self.autocast():
                logits = self.model(tokens, attention_mask=rows.mask.long()).logits.float()
        return logits[:, 0] if logits.shape[1] == 1 else torch.diff(logits)[:, 0]

    def export(self, pretrained: Pretrained, calibration: Calibration, folder: Path) -> None:
        model = self.merged()
        model.config.reward_calibration = calibration._asdict()
        if self.is_decoder:
            ensure_distinct_pad(model, pretrained.tokenizer, pretrained.renderer.stop_ids)
        export(model, pretrained.tokenizer, folder)
