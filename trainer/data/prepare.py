"""Clean raw sources, and split them so that no held-out prompt is trained on in any kind of data."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kfp_rlhf.trainer import report
from kfp_rlhf.trainer.config.prepare import KINDS
from kfp_rlhf.trainer.data.clean import Row, prompt_of, read_rows
from kfp_rlhf.trainer.data.records import Metrics, Split
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.split import side
from kfp_rlhf.trainer.data.writer import KindWriter
from kfp_rlhf.trainer.errors import InputError

DROPPED = "dropped.jsonl"


def prepare_data(sources: Mapping[str, Sequence[Source]], fraction: float, folder: Path) -> Metrics:
    """`sources` are keyed as in the settings: by kind, or by `heldout_` and a kind."""
    with contextlib.closing(_Prepared(folder, derive_prompts=not sources.get("prompts"))) as prepared:
        # The user's own held-out rows come first: every other row is checked against them.
        reserved = set()
        for kind in KINDS:
            for row in _read(sources.get(f"heldout_{kind}", ()), kind):
                reserved.add(row.key)
                prepared.add(kind, row, "heldout")
        for kind in KINDS:
            for row in _read(sources.get(kind, ()), kind):
                if row.record and row.key in reserved:
                    prepared.drop(kind, row, "heldout_overlap")
                else:
                    prepared.add(kind, row, side(row.key, fraction))
    metrics = {kind: prepared.writers[kind].metrics() for kind in KINDS if kind in prepared.writers}
    if empty := [kind for kind in metrics if not metrics[kind]["train"]]:
        report.say(f"No {' or '.join(empty)} are left to train on. Give more data, or hold out less of it.")
    if (fraction or reserved) and (empty := [kind for kind in metrics if not metrics[kind]["heldout"]]):
        report.say(f"No {' or '.join(empty)} are held out. Give more data, or raise the held-out fraction.")
    return metrics


def _read(sources: Sequence[Source], kind: str) -> Iterator[Row]:
    """The rows of one setting's sources, of which at least one must be usable."""
    outcomes: Counter[str | None] = Counter()
    first_places: dict[str | None, str] = {}
    for source in sources:
        shapes: Counter[str] = Counter()
        for row in read_rows(source, kind):
            shapes[row.shape] += 1
            outcomes[row.dropped] += 1
            first_places.setdefault(row.dropped, row.place)
            yield row
        found = ", ".join(f"{count:,} of {shape}" for shape, count in shapes.items())
        report.say(f"Read {kind} from {source.uri}. Rows: {found or 'none'}.")
    if sources and not outcomes[None]:
        reasons = "; ".join(f"{count} {why} (first at {first_places[why]})" for why, count in outcomes.most_common())
        raise InputError(
            f"There are no usable {kind} in {', '.join(source.uri for source in sources)}: "
            + (f"{reasons}. Mend those rows, or give other data." if reasons else "no rows. Give data that has some.")
        )


class _Prepared:
    """The output folder while it is being written."""

    def __init__(self, folder: Path, derive_prompts: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.derive_prompts = folder, derive_prompts
        self.writers: dict[str, KindWriter] = {}
        self.dropped = (folder / DROPPED).open("w", encoding="utf-8")

    def add(self, kind: str, row: Row, split: Split) -> None:
        if row.record is None or not self._writer(kind).add(row.record, split):
            self.drop(kind, row, row.dropped or "duplicate")
        elif self.derive_prompts and kind != "prompts":
            prompt = prompt_of(row.record["messages" if kind == "instructions" else "prompt"])
            if prompt:
                self.add("prompts", dataclasses.replace(row, record={"prompt": prompt}), split)

    def drop(self, kind: str, row: Row, reason: str) -> None:
        self._writer(kind).dropped[reason] += 1
        print(json.dumps({"kind": kind, "place": row.place, "reason": reason}), file=self.dropped)

    def close(self) -> None:
        self.dropped.close()
        for writer in self.writers.values():
            writer.close()

    def _writer(self, kind: str) -> KindWriter:
        if kind not in self.writers:
            self.writers[kind] = KindWriter(self.folder, kind)
        return self.writers[kind]
