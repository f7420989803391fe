"""Write the records of one kind, each once, to the two sides of the split."""

import hashlib
import marshal
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq

from kfp_rlhf.trainer.config.kinds import KINDS
from kfp_rlhf.trainer.data.records import Metrics, Record, Split

_CONVERSATION = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_GROUP_BYTES = 1 << 20


class KindWriter:
    def __init__(self, folder: Path, kind: str) -> None:
        (folder / kind).mkdir(parents=True, exist_ok=True)
        schema = pa.schema([(column, _CONVERSATION) for column in KINDS[kind].columns])
        self.files = {split: _File(folder / kind / f"{split}.parquet", schema) for split in get_args(Split)}
        self.dropped: Counter[str] = Counter()
        self.seen: set[bytes] = set()

    def add(self, record: Record, split: Split) -> bool:
        """Write a record, unless it has been written before."""
        encoded = marshal.dumps(record, 2)  # Several times faster than JSON. Later versions depend on identity.
        digest = hashlib.sha256(encoded).digest()[:16]
        if digest in self.seen:
            return False
        self.seen.add(digest)
        self.files[split].add(record, len(encoded))
        return True

    def metrics(self) -> Metrics:
        kept = {split: file.rows for split, file in self.files.items()}
        return {"read": sum(kept.values()) + self.dropped.total(), **kept, "dropped": dict(self.dropped.most_common())}

    def close(self) -> None:
        for file in self.files.values():
            file.close()


class _File:
    """Row groups end where the records' sizes say, so the same records give the same bytes."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.writer = pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False, write_statistics=False)
        self.group: list[Record] = []
        self.size = self.rows = 0
        # A group is compressed on another core while the next one fills.
        self.thread = ThreadPoolExecutor(1)
        self.written: Future[None] = self.thread.submit(lambda: None)

    def add(self, record: Record, size: int) -> None:
        self.group.append(record)
        self.rows += 1
        self.size += size
        if self.size >= _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.group:
            table = pa.Table.from_pylist(self.group, self.writer.schema)
            self.written.result()
            self.written = self.thread.submit(self.writer.write_table, table)
        self.group, self.size = [], 0

    def close(self) -> None:
        with self.writer, self.thread:
            self.flush()
            self.written.result()
