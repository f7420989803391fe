"""A batch is one flat run of tokens, cut into segments. It holds no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kfp_rlhf.trainer.data.samples import Comparison, Example


class Segment(NamedTuple):
    start: int
    length: int
    prefix: int | None  # The segment that this one continues: the prompt that a pair's replies share.

    @property
    def indices(self) -> range:
        return range(self.start, self.start + self.length)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [T]
    positions: Tensor  # [T], each token's place in its own sequence
    segments: list[Segment]
    leaves: list[int]  # The segments that end a sequence: one for an example, one for each reply of a comparison.
    targets: Tensor  # [N], the indices of the tokens that are predicted, each from the token before it

    @property
    def ends(self) -> list[int]:
        """The index of each sequence's last token."""
        return [self.segments[leaf].indices[-1] for leaf in self.leaves]

    def padded(self) -> "Padded":
        rows = []
        for leaf in map(self.segments.__getitem__, self.leaves):
            prefix = () if leaf.prefix is None else self.segments[leaf.prefix].indices
            rows.append(torch.tensor([*prefix, *leaf.indices], device=self.tokens.device))
        index = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        mask = index >= 0
        # A shared prompt stands in several rows, and any one of its copies will do.
        cells = torch.arange(index.numel(), device=index.device).view_as(index)
        origin = torch.zeros_like(self.tokens).scatter_reduce(0, index[mask], cells[mask], "amax")
        return Padded(self.tokens[index], mask, origin)


class Padded(NamedTuple):
    """The same sequences as rows, padded on the right, for an architecture that cannot take segments."""

    tokens: Tensor  # [S, L]. What stands in the padding is arbitrary.
    mask: Tensor  # [S, L]
    origin: Tensor  # [T], where each token of the batch is in the flattened rows


def pack(samples: Sequence[Example] | Sequence[Comparison], device: torch.device | str = "cpu") -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    leaves: list[int] = []
    targets: list[int] = []

    def add(ids: list[int], prefix: int | None = None) -> int:
        offset = 0 if prefix is None else segments[prefix].length
        segments.append(Segment(len(tokens), len(ids), prefix))
        tokens.extend(ids)
        positions.extend(range(offset, offset + len(ids)))
        return len(segments) - 1

    for sample in samples:
        if isinstance(sample, Example):
            targets.extend(len(tokens) + index for index, predicted in enumerate(sample.mask) if predicted)
            leaves.append(add(sample.ids))
        else:
            prompt = add(sample.prompt) if sample.prompt else None
            leaves.extend([add(reply, prompt) for reply in sample.replies])

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    return Batch(tensor(tokens), tensor(positions), segments, leaves, tensor(targets))
