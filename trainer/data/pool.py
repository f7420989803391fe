"""Bring together the rows that answer one prompt, wherever they stand in a setting's files. They wait on disk."""

import functools
import hashlib
import json
import pickle
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.store.scratch import scratch_folder

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE items (prompt INTEGER, address INTEGER, merit REAL, item BLOB);
    CREATE INDEX best_first ON items (prompt, address, merit DESC);
"""
# An address that ranks the replies to some prompt by itself has a scale of its own. All others become one address.
_JOIN_UNRANKED = """
    UPDATE items SET address = -1
    WHERE address NOT IN (SELECT address FROM items GROUP BY prompt, address HAVING min(merit) < max(merit))
"""
_GROUPS = "SELECT DISTINCT prompt, address FROM items INDEXED BY best_first ORDER BY prompt, address"
_ITEMS = "SELECT item FROM items INDEXED BY best_first WHERE prompt = ? AND address = ? ORDER BY merit DESC, rowid"


class Pool:
    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        self._numbers: dict[bytes, int] = {}  # Of the prompts, in the order in which they first came.
        self._addresses: set[int] = set()

    def add(self, prompt: Conversation, address: int, merit: float, item: Any) -> None:
        if self._database is None:
            self._database = sqlite3.connect(scratch_folder() / "pool")
            self._database.executescript(_SCHEMA)
        self._addresses.add(address)
        number = self._numbers.setdefault(short_hash(prompt), len(self._numbers))
        self._database.execute("INSERT INTO items VALUES (?, ?, ?, ?)", (number, address, merit, pickle.dumps(item)))

    def groups(self) -> Iterator[Callable[[], Iterator[Any]]]:
        """For each prompt and scale, a function that reads its items, the best first."""
        if self._database is None:
            return
        if len(self._addresses) > 1:
            self._database.execute(_JOIN_UNRANKED)
        for group in self._database.execute(_GROUPS):
            yield functools.partial(_items, self._database, group)

    def close(self) -> None:
        if self._database:
            self._database.close()


def short_hash(turns: Conversation) -> bytes:
    return hashlib.sha256(json.dumps(turns).encode()).digest()[:16]


def _items(database: sqlite3.Connection, group: tuple[int, int]) -> Iterator[Any]:
    """Pickle reads only what this process has written."""
    return (pickle.loads(item) for (item,) in database.execute(_ITEMS, group))
