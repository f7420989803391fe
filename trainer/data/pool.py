"""Bring together the rows that answer one prompt, wherever they stand in a file. They wait on disk."""

import hashlib
import itertools
import json
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from kfp_rlhf.trainer.data.records import Conversation
from kfp_rlhf.trainer.store.scratch import scratch_folder

_GROUPS = """
    SELECT first, item FROM items JOIN (SELECT prompt, MIN(rowid) AS first FROM items GROUP BY prompt) USING (prompt)
    ORDER BY first, merit DESC, items.rowid
"""


class Pool:
    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None

    def add(self, prompt: Conversation, merit: float, item: Any) -> None:
        if self._database is None:
            self._database = sqlite3.connect(scratch_folder() / "pool")
            self._database.execute("CREATE TABLE items (prompt BLOB, merit REAL, item BLOB)")
        digest = hashlib.sha256(json.dumps(prompt).encode()).digest()
        self._database.execute("INSERT INTO items VALUES (?, ?, ?)", (digest, merit, pickle.dumps(item)))

    def groups(self) -> Iterator[Iterator[Any]]:
        """Each prompt's items, the best first. Pickle reads only what this process has written."""
        for _, rows in itertools.groupby(self._database.execute(_GROUPS) if self._database else (), lambda row: row[0]):
            yield (pickle.loads(item) for _, item in rows)

    def close(self) -> None:
        if self._database:
            self._database.close()
