"""Records which model is in production, and which were before.

`registry/production.json` is the one file that changes, and only by a conditional write. It is a copy of the newest
entry in `registry/history/`, and each entry names the one before it, so the history changes in the same instant.
"""

import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal

from pydantic import Field

from kfp_rlhf.trainer.config import scheme
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.lineage import data_sources
from kfp_rlhf.trainer.store.location import Location, locate
from kfp_rlhf.trainer.store.manifest import Versioned
from kfp_rlhf.trainer.store.runs import Run

PRODUCTION = "production.json"
SERVED_ELSEWHERE = "served-elsewhere"


class HistoryEntry(Versioned):
    version: int
    action: Literal["promote", "rollback"]
    model: str  # The Hugging Face folder to serve.
    artifact: str
    content: str
    evaluation: str
    win_rate: float
    card: str
    run: str | None = None
    recipe: str | None = None  # The name of the recipe whose line of models this is.
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    name: str  # Of its file in history/.
    previous: str | None = Field(pattern=r"^[\w-]+$")


class Registry:
    def __init__(self, root: Location) -> None:
        self.root, self.location = root, root / "registry"
        self.reload()

    def reload(self) -> None:
        """Read production again. This object, and so `_advance`, works from the state as of this call."""
        self._seen = self.location.read(PRODUCTION)
        where = f"{self.location.uri}/{PRODUCTION}"
        self.production = None if self._seen is None else HistoryEntry.parse(self._seen, where)

    def require_production(self) -> HistoryEntry:
        if self.production is None:
            raise InputError(f"Nothing has been promoted in {self.location.uri}. Check --root.")
        return self.production

    def history(self) -> Iterator[HistoryEntry]:
        """The entries, newest first."""
        entry = self.production
        while entry:
            yield entry
            if not entry.previous:
                return
            name = f"history/{entry.previous}.json"
            entry = HistoryEntry.parse(self.location.read(name) or b"", f"{self.location.uri}/{name}")

    def recipe(self, entry: HistoryEntry | None = None) -> str | None:
        """The name of the recipe that an entry's model belongs to, by default of the one in production."""
        if (entry := entry or self.production) is None:
            return None
        if entry.recipe:
            return entry.recipe
        # Format 1 may lack the name, which the run that promoted the model then has.
        run = entry.run or next((e.run for e in self.history() if e.run and e.content == entry.content), None)
        return self._recipe_of(run) if run else None

    def is_example(self, entry: HistoryEntry) -> bool:
        """Whether the model, and all that it comes from, was trained on built-in data alone."""
        sources = data_sources(model) if (model := Artifact.at(entry.artifact)) else iter(())
        return scheme(next(sources, "")) == "builtin" and all(scheme(uri) == "builtin" for uri in sources)

    def promotion_by(self, run: str | None) -> HistoryEntry | None:
        return next((entry for entry in self.history() if run and entry.run == run), None)

    def cites(self, evaluation: str) -> bool:
        """Whether a promotion rests on the evaluation at this address."""
        return any(entry.evaluation == evaluation for entry in self.history())

    def withdrawn(self) -> set[str]:
        """The contents of the models that were rolled back, and not restored since."""
        withdrawn: set[str] = set()
        line: list[str] = []  # Models in the order of their promotion. A rollback to one withdraws all after it.
        for entry in reversed(list(self.history())):
            if entry.action == "rollback":
                place = len(line) - 1 - line[::-1].index(entry.content)
                withdrawn = (withdrawn | set(line[place:])) - {entry.content}
            else:
                line.append(entry.content)
        return withdrawn

    def promote(self, evaluation: Artifact, card: Callable[[int], str], run: str | None = None) -> HistoryEntry | None:
        """Put an evaluation's candidate into production, unless production has changed since `reload`."""
        self.location.require_atomic_swap()
        candidate = evaluation.input("model")
        name = self._next_name()
        self._protect_from_gc(candidate.uri)
        self.location.write(f"cards/{name}.md", card(self._next_version()).encode())
        entry = self._advance(
            name,
            action="promote",
            model=evaluation.model_folder("model"),
            artifact=candidate.uri,
            content=candidate.content,
            evaluation=evaluation.uri,
            win_rate=evaluation.metrics["win_rate"],
            card=f"{self.location.uri}/cards/{name}.md",
            run=run,
            recipe=self._recipe_of(run) if run else self.recipe(),
        )
        if entry is None:
            self.location.delete([f"cards/{name}.md"])
        return entry

    def rollback(self, to: int | None = None) -> HistoryEntry:
        """Go back to a version, by default the newest earlier one that was not itself rolled back."""
        unwanted = {self.require_production().content, *(self.withdrawn() if to is None else ())}
        target = next((e for e in self.history() if e.content not in unwanted and to in (None, e.version)), None)
        if target is None:
            which = "an earlier model" if to is None else f"a version {to} that differs from production"
            raise InputError(f"{self.location.uri} does not hold {which}. `rlhf history` shows what it holds.")
        ours, theirs = self.recipe(), self.recipe(target)
        if to is None and ours and theirs and ours != theirs:
            raise InputError(
                f"The model before, version {target.version}, is of the recipe {theirs}, and production is of {ours}. "
                f"To serve it all the same, give --to {target.version}."
            )
        if to is None and self.is_example(target) and not self.is_example(self.require_production()):
            raise InputError(
                f"The model before, version {target.version}, was trained only on built-in example data. "
                f"To serve it all the same, give --to {target.version}."
            )
        if target.model == f"{target.artifact}/model" and Artifact.at(target.artifact) is None:
            raise InputError(f"The model of version {target.version} is no longer at {target.artifact}.")
        self.location.require_atomic_swap()
        kept = target.model_dump(include={"model", "artifact", "content", "evaluation", "win_rate", "card"})
        entry = self._advance(self._next_name(), action="rollback", recipe=theirs, **kept)
        if entry is None:
            raise RlhfError("Production changed during the rollback, which did nothing. Look at `rlhf history`.")
        return entry

    def _protect_from_gc(self, model: str) -> None:
        """Tell the root that holds a model, if that is another, so that its `gc` leaves the model alone."""
        if artifact := Artifact.at(model):
            path = f"{artifact.manifest.stage}/{artifact.manifest.fingerprint}"
            home = artifact.uri.removesuffix(f"/{path}")
            if home not in (artifact.uri, self.root.uri):
                note = f"{artifact.uri} was promoted in {self.root.uri}. Delete this file to let it go.\n"
                (locate(home) / SERVED_ELSEWHERE).write(path, note.encode())

    def _recipe_of(self, run: str) -> str | None:
        return Run(self.root / "runs" / run.rpartition("/")[2]).recipe()

    def _next_version(self) -> int:
        return self.production.version + 1 if self.production else 1

    def _next_name(self) -> str:
        return f"{self._next_version():06d}-{uuid.uuid4().hex[:12]}"

    def _advance(self, name: str, **fields: Any) -> HistoryEntry | None:
        previous = self.production.name if self.production else None
        entry = HistoryEntry(version=self._next_version(), name=name, previous=previous, **fields)
        self.location.write(f"history/{name}.json", entry.encode())
        unanswered = None
        try:
            if self.location.swap(PRODUCTION, self._seen, entry.encode()):
                self._seen, self.production = entry.encode(), entry
                return entry
        except RlhfError as error:
            unanswered = error
        # The answer to a write can be lost, and its retry refused, so the history is what tells who won.
        try:
            self.reload()
            if any(each.name == name for each in islice(self.history(), self._next_version() - entry.version)):
                return entry
        except RlhfError as error:
            raise RlhfError(
                f"It is not known whether production is now version {entry.version}. Look at `rlhf history` before "
                f"you try again. {error}"
            ) from None
        if unanswered:  # The write may still arrive, so its entry stays.
            raise unanswered
        self.location.delete([f"history/{name}.json"])
        return None
