"""Clean raw sources, and split them so that no held-out prompt is trained on in any kind of data."""

import contextlib
import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kfp_rlhf.trainer import console
from kfp_rlhf.trainer.config.prepare import KINDS
from kfp_rlhf.trainer.data.clean import Row, read_rows
from kfp_rlhf.trainer.data.columns import Layout
from kfp_rlhf.trainer.data.records import Broken, Metrics, Split
from kfp_rlhf.trainer.data.shapes.kinds import prompt_of
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.split import side
from kfp_rlhf.trainer.data.tally import Tally
from kfp_rlhf.trainer.data.writer import KindWriter
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.artifact import DROPPED


def prepare_data(
    sources: Mapping[str, Sequence[Source]],
    fraction: float,
    folder: Path,
    layout: Layout | None = None,
    max_dropped: float | None = None,
) -> Metrics:
    """`sources` are keyed as in the settings: by kind, or by `heldout_` and a kind."""
    layout = layout or Layout()
    with (
        _rare_collections(),
        contextlib.closing(_Prepared(folder, derive_prompts=not sources.get("prompts"))) as prepared,
    ):
        # The user's own held-out rows come first: every other row is checked against them.
        reserved = set()
        for kind in KINDS:
            for source, row in _read(sources.get(f"heldout_{kind}", ()), kind, layout, max_dropped):
                reserved.add(row.key)
                prepared.add(kind, source, row, "heldout")
        for kind in KINDS:
            for source, row in _read(sources.get(kind, ()), kind, layout, max_dropped):
                if row.record and row.key in reserved:
                    prepared.drop(kind, source, row, "heldout_overlap")
                else:
                    prepared.add(kind, source, row, side(row.key, fraction))
    layout.require_found()
    metrics = {kind: prepared.writers[kind].metrics() for kind in KINDS if kind in prepared.writers}
    if empty := [kind for kind in metrics if not metrics[kind]["train"]]:
        console.say(f"No {' or '.join(empty)} are left to train on. Give more data, or hold out less of it.")
    if (fraction or reserved) and (empty := [kind for kind in metrics if not metrics[kind]["heldout"]]):
        console.say(f"No {' or '.join(empty)} are held out. Give more data, or raise the held-out fraction.")
    return metrics


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Rows make no cycles, and each full garbage collection walks the digests of all the rows so far."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _read(
    sources: Sequence[Source], kind: str, layout: Layout, max_dropped: float | None
) -> Iterator[tuple[Source, Row]]:
    """The rows of one setting's sources, of which at least one must be usable."""
    tallies = [Tally(source.uri, kind) for source in sources]
    for source, tally in zip(sources, tallies, strict=True):
        for row in read_rows(source, kind, layout):
            tally.add(row)
            yield source, row
        tally.announce()
    if sources and not any(tally.usable for tally in tallies):
        reasons = "; ".join(filter(None, (tally.reasons() for tally in tallies)))
        raise InputError(
            f"There are no usable {kind} in {', '.join(source.uri for source in sources)}: "
            + (f"{reasons}. Mend those rows, or give other data." if reasons else "no rows. Give data that has some.")
        )
    for tally in tallies:
        tally.require_at_most(max_dropped)


class _Prepared:
    """The output folder while it is being written."""

    def __init__(self, folder: Path, derive_prompts: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.derive_prompts = folder, derive_prompts
        self.writers: dict[str, KindWriter] = {}
        self.dropped = (folder / DROPPED).open("w", encoding="utf-8", errors="backslashreplace")

    def add(self, kind: str, source: Source, row: Row, split: Split) -> None:
        if row.record is None or not self._writer(kind).add(row.record, split):
            self.drop(kind, source, row, row.dropped or "duplicate")
        elif self.derive_prompts and kind != "prompts":
            prompt = prompt_of(row.record["messages" if kind == "instructions" else "prompt"])
            if prompt and not self._writer("prompts").add({"prompt": prompt}, split):
                self._writer("prompts").dropped["duplicate"] += 1  # No row of the user's is lost, so none is listed.

    def drop(self, kind: str, source: Source, row: Row, reason: str) -> None:
        self._writer(kind).dropped[reason] += 1
        entry: Metrics = {"kind": kind, "source": source.uri, "place": row.place, "reason": reason}
        if isinstance(row.raw, Broken):
            entry |= {"fault": row.raw.fault, "row": row.raw.text}
        elif reason != "duplicate":  # JSON has no dates, bytes or NaN, so those become text.
            entry["row"] = json.loads(json.dumps(row.raw, default=str), parse_constant=str)
        print(json.dumps(entry, ensure_ascii=False), file=self.dropped)

    def close(self) -> None:
        self.dropped.close()
        for writer in self.writers.values():
            writer.close()

    def _writer(self, kind: str) -> KindWriter:
        if kind not in self.writers:
            self.writers[kind] = KindWriter(self.folder, kind)
        return self.writers[kind]
