"""The sampling that a model will be served with, which its generation_config.json sets."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers as hf
from torch import Tensor

from kfp_rlhf.trainer.config import SamplingSettings
from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.models.pretrained import Pretrained

# (the option's value, the prompt's length, the stop ids) -> its processor. In the order that `generate` applies them.
_PROCESSORS: dict[str, Callable[[Any, int, Tensor], hf.LogitsProcessor]] = {
    "sequence_bias": lambda value, *_: hf.SequenceBiasLogitsProcessor(value),
    "repetition_penalty": lambda value, *_: hf.RepetitionPenaltyLogitsProcessor(float(value)),
    "no_repeat_ngram_size": lambda value, *_: hf.NoRepeatNGramLogitsProcessor(value),
    "bad_words_ids": lambda value, _, stops: hf.NoBadWordsLogitsProcessor(value, stops),
    "min_length": lambda value, _, stops: hf.MinLengthLogitsProcessor(value, stops),
    "min_new_tokens": lambda value, start, stops: hf.MinNewTokensLengthLogitsProcessor(start, value, stops),
    "suppress_tokens": lambda value, _, stops: hf.SuppressTokensLogitsProcessor(value, stops.device),
    "begin_suppress_tokens": lambda ids, start, stops: hf.SuppressTokensAtBeginLogitsProcessor(
        ids, start, stops.device
    ),
    "temperature": lambda value, *_: hf.TemperatureLogitsWarper(float(value)),
    "top_k": lambda value, *_: hf.TopKLogitsWarper(value),
    "top_p": lambda value, *_: hf.TopPLogitsWarper(value),
    "min_p": lambda value, *_: hf.MinPLogitsWarper(value),
    "typical_p": lambda value, *_: hf.TypicalLogitsWarper(value),
    "epsilon_cutoff": lambda value, *_: hf.EpsilonLogitsWarper(value),
    "eta_cutoff": lambda value, _, stops: hf.EtaLogitsWarper(value, device=stops.device),
}
_NOT_APPLIED = (
    *("num_beams", "penalty_alpha", "dola_layers", "guidance_scale", "top_h", "stop_strings", "watermarking_config"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
)
_NEUTRAL_AT_ONE = ("repetition_penalty", "top_p", "typical_p", "num_beams", "guidance_scale")
_USUAL_TEMPERATURE: float = SamplingSettings.model_fields["temperature"].default

Shape = Callable[[list[int], Tensor], Tensor]  # (the reply so far, the next token's logits) -> the logits to draw from


@dataclass(frozen=True)
class ServedSampling:
    options: dict[str, Any]  # Those that are applied. There is always a temperature.
    max_new_tokens: int | None
    not_applied: list[str]

    @classmethod
    def of(cls, pretrained: Pretrained, temperature: float | None) -> Self:
        """A `temperature` that is given takes the place of the model's own."""
        file = pretrained.folder / "generation_config.json"
        config = json.loads(file.read_bytes()) if file.exists() else {}
        given = {key: value for key, value in config.items() if value and not (key in _NEUTRAL_AT_ONE and value == 1)}
        options = {key: given[key] for key in _PROCESSORS if key in given}
        if temperature is None and (config.get("do_sample") is False or config.get("temperature") == 0):
            options["top_k"] = 1
        own = given.get("temperature", 1.0 if config.get("do_sample") else _USUAL_TEMPERATURE)
        options["temperature"] = temperature or own
        served = cls(options, given.get("max_new_tokens"), [key for key in _NOT_APPLIED if key in given])
        try:
            served.shape([0], pretrained.renderer.stop_ids, torch.device("cpu"))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The generation_config.json of {pretrained.uri} is not valid: {first_line(error)}."
            ) from None
        return served

    @property
    def temperature(self) -> float:
        return float(self.options["temperature"])

    @property
    def is_plain(self) -> bool:
        """Whether the temperature alone shapes the distribution."""
        return len(self.options) == 1

    def shape(self, prompt: list[int], stop_ids: Sequence[int], device: torch.device) -> Shape:
        stops = torch.tensor(stop_ids, device=device)
        makers = [(make, self.options[key]) for key, make in _PROCESSORS.items() if key in self.options]
        processors = [make(value, len(prompt), stops) for make, value in makers]

        def apply(reply: list[int], logits: Tensor) -> Tensor:
            ids: Any = torch.tensor([prompt + reply], device=device)
            scores: Any = logits[None]
            for processor in processors:
                scores = processor(ids, scores)
            return torch.as_tensor(scores[0])

        return apply
