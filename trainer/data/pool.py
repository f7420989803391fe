"""Bring together the rows that answer one prompt, wherever they stand in a setting's files. They wait on disk."""

import hashlib
import itertools
import json
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.store.scratch import scratch_folder

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE items (prompt INTEGER, merit REAL, item BLOB);
    CREATE INDEX best_first ON items (prompt, merit DESC);
"""
_GROUPS = "SELECT prompt, item FROM items INDEXED BY best_first ORDER BY prompt, merit DESC, rowid"


class Pool:
    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        self._numbers: dict[bytes, int] = {}  # Of the prompts, in the order in which they first came.

    def add(self, prompt: Conversation, merit: float, item: Any) -> None:
        if self._database is None:
            self._database = sqlite3.connect(scratch_folder() / "pool")
            self._database.executescript(_SCHEMA)
        digest = hashlib.sha256(json.dumps(prompt).encode()).digest()[:16]
        number = self._numbers.setdefault(digest, len(self._numbers))
        self._database.execute("INSERT INTO items VALUES (?, ?, ?)", (number, merit, pickle.dumps(item)))

    def groups(self) -> Iterator[Iterator[Any]]:
        """Each prompt's items, the best first. Pickle reads only what this process has written."""
        for _, rows in itertools.groupby(self._database.execute(_GROUPS) if self._database else (), lambda row: row[0]):
            yield (pickle.loads(item) for _, item in rows)

    def close(self) -> None:
        if self._database:
            self._database.close()
