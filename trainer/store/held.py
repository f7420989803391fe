"""The candidate that waits for a person's approval. A root has at most one, and a later one replaces it."""

from typing import Self

from kfp_rlhf.trainer.store.damage import read_if_whole
from kfp_rlhf.trainer.store.manifest import Versioned
from kfp_rlhf.trainer.store.moves import Move
from kfp_rlhf.trainer.store.registry import Registry

HELD = "held.json"


class Held(Versioned):
    run: str  # Its id.
    model: str
    content: str
    evaluations: list[str]  # All of the candidate's.
    replaces: str | None  # The name of the entry that was in production.
    root: str  # Where the root was.

    @classmethod
    def last(cls, registry: Registry) -> Self | None:
        """The candidate that was held last, whatever has become of it."""
        if (held := read_if_whole(cls, registry.location, HELD)) is None:
            return None
        move = Move(held.root, registry.root.uri)
        evaluations = [move(uri) for uri in held.evaluations]
        return held.model_copy(update={"model": move(held.model), "evaluations": evaluations, "root": move.new})

    @classmethod
    def waiting(cls, registry: Registry) -> Self | None:
        """Any change of production ends the wait, so an approval has nothing to write after its promotion."""
        held = cls.last(registry)
        return held if held and held.replaces == (registry.production and registry.production.name) else None

    def __str__(self) -> str:
        return f"The model of run {self.run} passed, and waits for `rlhf approve {self.run}`."
