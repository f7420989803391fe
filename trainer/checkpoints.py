"""Saving and restoring everything that has state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.parallel import World
from kfp_rlhf.trainer.report import say
from kfp_rlhf.trainer.store.artifact import STEPS, Artifact
from kfp_rlhf.trainer.store.jsonfiles import from_json_lines, to_json_lines
from kfp_rlhf.trainer.store.output import Output
from kfp_rlhf.trainer.store.scratch import scratch_folder


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Checkpoints:
    """A checkpoint holds each part's state and the steps so far. Data order and sampling need none of their own."""

    output: Output
    world: World
    parts: Mapping[str, Stateful]

    def save(self, steps: list[Metrics]) -> None:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        if self.world.is_leader:
            folder = scratch_folder()
            for name, state in states.items():
                torch.save(state, folder / f"{name}.pt")
            (folder / STEPS).write_bytes(to_json_lines(steps))
            self.output.save_checkpoint(len(steps), folder)

    def restore(self) -> list[Metrics]:
        """Load the newest sound checkpoint, if there is one, and return the steps that led to it."""
        for location in self.output.checkpoints():
            try:
                folder = Artifact.open(location.uri).fetch()
            except InputError as error:
                say(f"Passing over a damaged checkpoint. {error}")
                continue
            for name, part in self.parts.items():
                part.load_state_dict(torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=True))
            steps = from_json_lines((folder / STEPS).read_bytes())
            say(f"Resuming after step {len(steps)}.")
            return steps
        return []
