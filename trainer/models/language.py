"""A causal language model: the thing that SFT trains, PPO's actor, and its reference."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from kfp_rlhf.trainer.config.labels import class_names
from kfp_rlhf.trainer.data.batch import Batch
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.models.export import Export
from kfp_rlhf.trainer.models.leftovers import leftover_tensors
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.small_files import ending_at
from kfp_rlhf.trainer.models.softmax import fused_softmax_statistics, softmax_statistics
from kfp_rlhf.trainer.models.token_rows import Correction, frozen_logits, logit_correction
from kfp_rlhf.trainer.models.towers import is_causal, language_class
from kfp_rlhf.trainer.models.weights import Weights

_LOGITS_AT_ONCE = 2**25  # Or more, where there is memory for them.
_MOST_LOGITS = 2**31 - 1  # Kernels index more than these in 64 bits, which is slower.
_COMMON_TOKENS = 1024  # A vocabulary lists its most frequent tokens first.


class Predictions(NamedTuple):
    """What a model says of a batch's N targets. The [N, vocabulary] logits are computed in chunks that fit."""

    logprobs: Tensor  # [N]
    mean_logprobs: Tensor  # [N], over the vocabulary, for label smoothing
    log_normalisers: Tensor  # [N], the logits' logsumexp, for the z-loss


def require_causal(pretrained: Pretrained) -> Pretrained:
    require_causal_config(pretrained.config, pretrained.uri)
    return pretrained


def require_causal_config(config: PreTrainedConfig, uri: str) -> None:
    if class_names(config.to_dict()):
        raise InputError(f"{uri} is a reward model or a classifier, where a language model is needed.")
    if not is_causal(config):
        raise InputError(f"{uri} is a {config.model_type} model, which is not a causal language model.")


class LanguageModel(Network):
    def __init__(self, model: PreTrainedModel, known_ids: int | None = None) -> None:
        """Only the first `known_ids` ids are sampled. The others have no text, so no judge would see them."""
        super().__init__(model)
        config = model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.known_ids = min(known_ids or self.vocab_size, self.vocab_size)
        self._logits_scaling: float = getattr(config, "logits_scaling", 1.0) / (
            getattr(config, "logit_scale", None) or 1.0
        )
        self._softcap: float | None = getattr(config, "final_logit_softcapping", None)
        if model.config.model_type == "gemma3":  # With its tower, it ignores its text model's cap.
            self._softcap = None
        head = model.get_output_embeddings()
        if self.packed:  # The head of each such architecture is a linear layer with no bias.
            head.forward = functools.partial(_project, head)

    @classmethod
    def load(cls, pretrained: Pretrained) -> Self:
        return cls(pretrained.load(language_class(pretrained.config))[0], pretrained.known_ids)

    def forward(self, batch: Batch, temperature: float | None = None) -> Predictions:
        """With a temperature, these are the sampler's predictions. Without, they are those of transformers' loss."""
        before, targets = batch.before, batch.tokens[batch.targets]
        ids = slice(self.known_ids if temperature else None)
        with self.autocast():
            if self.packed:
                states = self.hidden(batch)
                score = functools.partial(self._score, logit_correction(self.model.get_output_embeddings()), ids)
                return Predictions(*self._chunked(score, states[before], targets, temperature or 1.0))
            # Other architectures scale, cap or transform their logits, each in its own way, so they compute them.
            rows = self.longrope.as_sampled(batch.padded()) if self.longrope and temperature else batch.padded()
            output = self.run_padded(self.model, rows)
            logits = output.logits.flatten(0, 1)[rows.origin[before], ids]
            return Predictions(*self._chunked(_score_a_copy, logits, targets, temperature or 1.0))

    def logits(self, states: Tensor) -> Tensor:
        """A packed architecture's logits, in fp32. [N, d] -> [N, V]"""
        return self._scaled(self.model.get_output_embeddings()(states))

    def export(self, pretrained: Pretrained, folder: Path, weights: Weights | None = None) -> None:
        """Whichever file a server takes the end token from, it stops where training taught the model to."""
        export, stop_ids = Export(self, weights), list(pretrained.renderer.stop_ids)
        model = export.skeleton
        model.generation_config.eos_token_id = stop_ids
        for config in (model.config, model.config.get_text_config()):
            listed = getattr(config, "eos_token_id", None)
            if listed is not None or config is model.config.get_text_config():
                config.eos_token_id = stop_ids if isinstance(listed, list) else stop_ids[0]
        if leftovers := leftover_tensors(model, pretrained.fetch()):
            log.info(f"The export keeps {len(leftovers)} tensors that training does not use, such as {min(leftovers)}.")
        export.write(pretrained, ending_at(pretrained.tokenizer, stop_ids[0]), folder, leftovers)

    def _scaled(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self._logits_scaling == 1 else logits.float() / self._logits_scaling
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    def _score(self, correct: Correction, ids: slice, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        head = self.model.get_output_embeddings()
        if self.fused and not self._softcap:
            logits, shift = _shifted(head, states)
            return fused_softmax_statistics(
                correct(states, logits)[:, ids], shift, targets, temperature * self._logits_scaling
            )
        return softmax_statistics(
            self._scaled(correct(states, frozen_logits(head, states))[:, ids]), targets, temperature
        )

    def _chunked(
        self, score: Callable[[Tensor, Tensor, float], Tensor], inputs: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        # A logit and its gradient take the type that is computed in. Unfused there is a copy in fp32 as well, and a
        # cap adds its tanh and their gradients.
        copies = 4 if self._softcap else 0 if self.fused else 1
        fitting = int(self.logit_bytes) // (2 * self.compute_dtype.itemsize + 4 * copies)
        logits = min(max(fitting, _LOGITS_AT_ONCE), _MOST_LOGITS)
        size = max(1, logits // self.vocab_size)
        *earlier, last = zip(inputs.split(size), targets.split(size), strict=True)
        # The backward pass starts with the last chunk, and recomputes the others one at a time.
        chunks = [checkpoint(score, *chunk, temperature, use_reentrant=False) for chunk in earlier]
        logprobs, mean_logprobs, normalisers = torch.cat([*chunks, score(*last, temperature)], dim=1)
        return logprobs, mean_logprobs, normalisers


def _score_a_copy(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return softmax_statistics(logits.to(torch.float32, copy=True), targets, temperature)


def _project(head: nn.Linear, states: Tensor) -> Tensor:
    """The head's own function, with less rounding in half precision."""
    logits, shift = _shifted(head, states)
    return logits if shift is None else logits.float().add_(shift)


def _shifted(head: nn.Linear, states: Tensor) -> tuple[Tensor, Tensor | None]:
    """The logits less a shift for each row, and that shift. [N, d] -> [N, V], [N, 1]

    GPT-2's logits are near -100, where bf16 has steps of 0.5. So each row is shifted to put its likely tokens near 0
    while the product is still in the fp32 accumulator.
    """
    if states.ndim != 2 or not torch.is_autocast_enabled(states.device.type):
        return F.linear(states, head.weight), None
    with torch.no_grad():
        shift = F.linear(states, head.weight[:_COMMON_TOKENS]).amax(-1, keepdim=True)
    return F.linear(states, head.weight, -shift), shift
