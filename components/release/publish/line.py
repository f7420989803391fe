"""A root's line of models, as other systems are told of it."""

import itertools
from dataclasses import dataclass
from typing import Literal, Self

from kfp_rlhf.components.summary import numbers_in
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.redact import without_slice_value
from kfp_rlhf.trainer.store import Artifact, HistoryEntry, Location, Registry, digest
from kfp_rlhf.trainer.store.lineage import ancestry

Status = Literal["production", "earlier", "withdrawn", "freed"]

# The names of the tags, properties and annotations by which we know what we have published.
ROOT, VERSION, STATUS = "kfp-rlhf/root", "kfp-rlhf/version", "kfp-rlhf/status"
_NEAREST_ANCESTORS = 20


@dataclass(frozen=True)
class Version:
    """A model that is or was in production. A rollback to it makes no new one."""

    entry: HistoryEntry  # The one that first put it there.
    uri: str  # The folder to serve.
    status: Status
    registry: Location

    @property
    def number(self) -> int:
        return self.entry.version if self.entry.evaluation else 0

    @property
    def name(self) -> str:
        """The hash tells it from the version of that number in a root that has been started anew, or moved."""
        return f"v{self.number}-{digest([self.uri, self.entry.content])[:8]}"

    def card(self, limit: int) -> str:
        """The model card without its front matter, cut at a section if it has more than `limit` bytes."""
        text = self.registry.read(self.entry.card.removeprefix(f"{self.registry.uri}/")) or b""
        text = "\n".join(map(without_slice_value, text.decode().split("\n"))).encode()  # Of an overruled refusal.
        text, ending = text[max(0, text.find(b"# ")) :], f"\nThe whole card is {self.entry.card}\n".encode()
        return (text if len(text) <= limit else text[: limit - len(ending)].rpartition(b"\n## ")[0] + ending).decode()

    def metadata(self) -> dict[str, str | float]:
        """Its metrics, and its lineage as far as the nearest artifact of each stage."""
        found = self.entry.model_dump(include={"content", "artifact", "evaluation", "card", "run", "approved_by"})
        found |= {"version": str(self.number), "overrule_reason": self.entry.overrule_reason}
        if evaluation := Artifact.at(self.entry.evaluation or ""):
            metrics = evaluation.metrics
            numbers = numbers_in(metrics["candidate"]) | numbers_in(metrics)
            found |= {f"metrics.{name}": value for name, value in numbers.items()}
            found["lineage.baseline"] = evaluation.input("baseline").uri
        if model := Artifact.at(self.entry.artifact):
            for ancestor in itertools.islice(ancestry(model), _NEAREST_ANCESTORS):
                found.setdefault(f"lineage.{ancestor.manifest.stage}", ancestor.uri)
        found["lineage.base"] = self.entry.base and self.entry.base.uri
        return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Line:
    root: Location
    versions: list[Version]  # Oldest first.
    take_over: bool  # Whether it replaces what another root has published.
    recreate_service: bool  # Whether it does so if one that it has published to is absent.

    @classmethod
    def of(cls, registry: Registry, root_uri: str | None, take_over: bool, recreate_service: bool) -> Self:
        production, withdrawn, freed = registry.require_production(), registry.withdrawn(), registry.freed()
        first: dict[str, HistoryEntry] = {}
        for entry in reversed(list(registry.history())):
            first.setdefault(entry.artifact + entry.content, entry)

        def status(entry: HistoryEntry) -> Status:
            if (entry.artifact, entry.content) == (production.artifact, production.content):
                return "production"
            return "freed" if entry.artifact in freed else "withdrawn" if entry.content in withdrawn else "earlier"

        versions = [
            Version(entry, _address(entry, registry.root.uri, root_uri), status(entry), registry.location)
            for entry in first.values()
        ]
        return cls(registry.root, versions, take_over, recreate_service)

    @property
    def production(self) -> Version:
        return next(version for version in self.versions if version.status == "production")

    def statuses(self, published: dict[str, str]) -> dict[str, str]:
        """The new status of each published version, by its name, whose status there is not the one that it has."""
        wanted = {name: "earlier" for name, status in published.items() if status == "production"}
        wanted |= {version.name: version.status for version in self.versions if version.name in published}
        return {name: status for name, status in wanted.items() if status != published[name]}

    def require_own(self, what: str, owner: str | None) -> None:
        """A trial of a recipe under another root must not replace what the real one serves."""
        if owner not in (None, self.root.uri) and not self.take_over:
            raise InputError(
                f"{what} follows the root {owner}. Give this one another name there. To replace that root, as after "
                "a move, run `rlhf publish --take-over`."
            )


def _address(entry: HistoryEntry, root: str, root_uri: str | None) -> str:
    if entry.content.startswith("revision:"):
        return f"hf://{entry.model}:{entry.content.removeprefix('revision:')}"
    if root_uri and entry.model.startswith(f"{root}/"):
        return root_uri.rstrip("/") + entry.model.removeprefix(root)
    return entry.model
