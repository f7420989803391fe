"""One stage of a pipeline, cut from transformers' own forward pass.

Every stage runs the same computation on the same samples, and skips the blocks that are not its own. It hands on the
hidden states with the logits of all routers so far. So the last stage sees what one process would, the loss needs to
know nothing of stages, and the routers' losses flow back with the other gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.network import Network


class _HandedOn(Exception):  # It is no error: it ends a pass before the head.
    pass


class Stage(nn.Module):
    """A parcel is [rows, d + E x the layers with experts so far]. Rows past a pass's tokens are padding."""

    def __init__(self, network: Network, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        body, blocks = network.model.base_model, network.blocks()
        own = [index for index, block in enumerate(blocks) if block in parts]
        self.is_first, self.is_last = own[0] == 0, own[-1] == len(blocks) - 1
        self.width, self.experts = body.config.hidden_size, vars(experts_in(body)[0])["num_experts"]
        self.width_in, self.width_out = (
            self.width + self.experts * sum(len(experts_in(block)) for block in blocks[:end])
            for end in (own[0], own[-1] + 1)
        )
        self.rows = 0
        self.passes: Iterator[Callable[[], Tensor]] = iter(())  # Still to run, in order. Each gives its loss.
        self._received = torch.empty(0)

        for block in blocks[: own[0]]:
            block.forward = self._earlier_block
        for skipped in (*blocks[own[-1] + 1 :], *([] if self.is_last else [body.norm])):
            skipped.forward = _unchanged
        if not self.is_first:
            body.get_input_embeddings().forward = self._earlier_embeddings
        body.register_forward_hook(self._after_the_blocks, with_kwargs=True)

    def forward(self, received: Tensor) -> Tensor:
        """The next pass. The last stage gives its loss, and the others a parcel."""
        self._received = received
        try:
            return next(self.passes)()
        except _HandedOn as handed_on:
            parcel: Tensor = handed_on.args[0]
            return F.pad(parcel, (0, self.width_out - parcel.shape[1], 0, self.rows - len(parcel)))
        finally:
            self._received = torch.empty(0)

    def _earlier_embeddings(self, tokens: Tensor) -> Tensor:
        """Only their shape is used."""
        return self._received.new_zeros(()).expand(*tokens.shape, self.width)

    def _earlier_block(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._received[: states.shape[:-1].numel(), : self.width].reshape(states.shape)

    def _after_the_blocks(self, body: nn.Module, arguments: Any, options: dict[str, Any], output: Any) -> None:
        states, routers = output.last_hidden_state.flatten(0, 1), ()
        if options.get("output_router_logits"):
            earlier = self._received[: len(states), self.width :] if self.width_in > self.width else None
            routers = (*(() if earlier is None else earlier.split(self.experts, 1)), *(output.router_logits or ()))
            output["router_logits"] = routers
        if not self.is_last:
            raise _HandedOn(torch.cat([states, *routers], dim=1).float())


def _unchanged(states: Tensor, *_: Any, **__: Any) -> Tensor:
    return states
