"""The registry's history: a file for each promotion and rollback, which names the one before it."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from pydantic import Field

from kfp_rlhf.trainer.errors import Damaged
from kfp_rlhf.trainer.store.damage import read_if_whole
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import InputEntry, Versioned
from kfp_rlhf.trainer.store.moves import Move

REGISTRY = "registry"
HISTORY = f"{REGISTRY}/history"
CARDS = f"{REGISTRY}/cards"

Action = Literal["promote", "rollback"]


class HistoryEntry(Versioned):
    version: int
    action: Action
    model: str  # The Hugging Face folder to serve.
    artifact: str  # For a model on the hub, NAME@COMMIT.
    content: str  # The hash of the model's files, or `revision:COMMIT`.
    evaluation: str | None  # None for the base model, which was never promoted.
    win_rate: float | None
    card: str
    run: str | None = None
    recipe: str | None = None  # The name of the recipe whose line of models this is.
    approved_by: str | None = None  # The user who approved it, or overruled its refusal.
    overrule_reason: str | None = None
    overruled: list[str] = []  # The gates' reasons for refusing it.
    # Each entry repeats these two, so that they outlive an older entry that is damaged. Format 1 may lack them.
    base: InputEntry | None = None  # The model that the first promotion beat.
    withdrawals: list[str] | None = None  # The contents of all models that are withdrawn.
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    name: str  # Of its file in history/.
    previous: str | None = Field(pattern=r"^[\w-]+$")

    def under(self, root: Location) -> Self:
        """The entry with the addresses that hold in this root. Its card's address tells where the root was."""
        move = Move(self.card.rpartition(f"/{CARDS}/")[0], root.uri)
        moved = {key: move.optional(getattr(self, key)) for key in ("model", "artifact", "evaluation", "card", "run")}
        base = self.base and InputEntry(uri=move(self.base.uri), content=self.base.content)
        return self.model_copy(update={**moved, "base": base})


class LostEntry(NamedTuple):
    """What is still known of a version whose entry is damaged or gone."""

    version: int
    action: Action
    content: str  # Empty if it is not known.


def walk(root: Location, newest: HistoryEntry | None) -> Iterator[HistoryEntry | LostEntry]:
    """Every version from this entry down."""
    if newest is None:
        return
    yield newest
    name = newest.previous
    for version in range(newest.version - 1, 0, -1):
        entry = _read(root, name) if name else _find(root, version)
        yield entry or _lost(root, version, name)
        name = entry.previous if entry else None


def newest_entry(root: Location) -> HistoryEntry | None:
    """What `production.json` last held, as far as the history can tell."""
    if not (names := _names(root / HISTORY, r"\d+", "json")):
        return None
    if entry := _find(root, int(max(names).partition("-")[0])):
        return entry
    raise Damaged(
        f"{root.uri}/{HISTORY}/{max(names)}.json is damaged, and production.json cannot be read either, so what is "
        "served is not known. Restore one of them. Or delete that entry, and the version before it counts as served."
    )


def withdrawn_after(entries: Iterable[HistoryEntry | LostEntry]) -> set[str]:
    """The contents of the models that were rolled back, and not restored since. The entries come oldest first."""
    withdrawn: set[str] = set()
    line: list[str] = []  # Models in the order of their promotion. A rollback to one withdraws all after it.
    served = ""
    for entry in entries:
        if entry.action == "promote":
            line.append(entry.content)
        elif entry.content and entry.content in line:
            withdrawn.update(line[len(line) - line[::-1].index(entry.content) :])
        elif isinstance(entry, HistoryEntry) and entry.evaluation is None:  # The base comes before them all.
            withdrawn.update(line)
        elif served in line:  # How far back it went is not known.
            withdrawn.add(served)
        if isinstance(entry, HistoryEntry) and entry.withdrawals is not None:
            withdrawn = set(entry.withdrawals)
        served = entry.content
        withdrawn -= {served, ""}
    return withdrawn


def _read(root: Location, name: str) -> HistoryEntry | None:
    entry = read_if_whole(HistoryEntry, root / HISTORY, f"{name}.json")
    return entry and entry.under(root)


def _find(root: Location, version: int) -> HistoryEntry | None:
    """A change that died before it took effect leaves an entry too. The one that did take effect came later."""
    entries = filter(None, (_read(root, name) for name in _names(root / HISTORY, f"{version:06d}", "json")))
    return max(reversed(list(entries)), key=lambda entry: entry.at, default=None)


def _lost(root: Location, version: int, name: str | None) -> LostEntry:
    """Only a promotion has a card of its own name, and the first hash in a card is the model's."""
    for each in [name] if name else _names(root / CARDS, f"{version:06d}", "md")[-1:]:
        if (card := (root / CARDS).read(f"{each}.md")) is not None:
            content = re.search(rb"sha256:[0-9a-f]{64}", card)
            return LostEntry(version, "promote", content[0].decode() if content else "")
    return LostEntry(version, "rollback", "")


def _names(folder: Location, version: str, ending: str) -> list[str]:
    """The names of the files whose version matches, without their ending, in the order in which they were written."""
    files = folder.files()
    names = [name for name in files if re.fullmatch(rf"{version}-[0-9a-f]+\.{ending}", name)]
    return [name.removesuffix(f".{ending}") for name in sorted(names, key=lambda name: files[name].modified)]
