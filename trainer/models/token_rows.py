"""Training a few tokens' rows of a frozen embedding table or language-model head.

peft's trainable tokens copy the whole table in every pass, and compute a gradient for all of it. These do neither.
"""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# (states [N, d], the frozen head's logits [N, V]) -> those logits, changed in place to what the trained rows give
Correction = Callable[[Tensor, Tensor], Tensor]
_BLANK = 1e-6  # An embedding with no larger value is as good as zero.


class TokenRows(nn.Module):
    """Takes the place of some rows in one table, or in several that are tied. Its parameter has peft's name."""

    tokens: Tensor

    def __init__(self, tables: Sequence[Any], tokens: Collection[int]) -> None:
        super().__init__()
        self.enabled = True
        self.register_buffer("tokens", torch.tensor(sorted(tokens)), persistent=False)
        weight = tables[0].weight.detach()
        self.tables, self.vocabulary, self.start = tuple(tables), len(weight), weight[self.tokens]
        rows = _unblanked(self.start, weight) if isinstance(tables[0], nn.Embedding) else self.start.clone()
        self.trainable_tokens_delta = nn.ParameterDict({"default": rows})
        for table in tables:
            table.token_adapter = self
            table.forward = functools.partial(self._through, table, table.forward)

    @property
    def rows(self) -> Tensor:
        rows: Tensor = self.trainable_tokens_delta["default"]
        return rows

    def merged(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.index_copy(0, self.tokens.to(table.device), rows)

    def _through(self, table: nn.Module, frozen: Callable[..., Tensor], *inputs: Tensor, **options: Any) -> Tensor:
        if options.pop("frozen_rows", False) or not self.enabled:
            return frozen(*inputs, **options)
        if len(inputs) == 1 and not options:
            if type(table) is nn.Linear:
                return logit_correction(table)(inputs[0], frozen(*inputs))
            if isinstance(table, nn.Embedding):
                is_trained, row = (inputs[0][..., None] == self.tokens).max(-1)
                return torch.where(is_trained[..., None], _forward_with(table, self.rows)(row), frozen(*inputs))
        # A model's own code may use its table in any way, so it gets a whole one.
        return _forward_with(table, self.merged(table.get_parameter("weight"), self.rows))(*inputs, **options)


def _unblanked(rows: Tensor, table: Tensor) -> Tensor:
    """Starts any blank embedding among the rows from the mean one.

    At the start of a sequence, a blank embedding stays blank in every layer, and each norm multiplies its gradient by
    about a thousand, until it overflows.
    """
    return torch.where(rows.abs().amax(-1, keepdim=True) < _BLANK, table.mean(0), rows)


def frozen_logits(head: nn.Linear, states: Tensor) -> Tensor:
    """The logits that a `Correction` takes."""
    logits: Tensor = head(states, frozen_rows=True) if hasattr(head, "token_adapter") else head(states)
    return logits


def logit_correction(head: nn.Linear) -> Correction:
    """Reads the trained rows once for a pass. Gemini gathers them for each read, which all ranks must do together."""
    trained: TokenRows | None = getattr(head, "token_adapter", None)
    if trained is None or not trained.enabled:
        return lambda _, logits: logits
    tokens, change = trained.tokens, torch.sub(trained.rows, head.weight[trained.tokens])
    # Adding passes the logits' gradient on as it is. Overwriting would need a copy of it.
    return lambda states, logits: logits.index_add_(-1, tokens, F.linear(states, change).to(logits.dtype))


def _forward_with(table: nn.Module, weight: Tensor) -> Callable[..., Tensor]:
    """The table's own function with another weight. Gemma's, for one, scales the rows that it looks up."""
    other = copy.copy(table)
    vars(other).update(weight=weight, padding_idx=None)
    return functools.partial(type(table).forward, other)
