"""Clean raw sources, and split them so that no held-out prompt is trained on in any kind of data."""

import contextlib
import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kfp_rlhf.trainer import console
from kfp_rlhf.trainer.config.prepare import KINDS
from kfp_rlhf.trainer.data.clean import Row, first_fields, read_rows
from kfp_rlhf.trainer.data.columns import Layout
from kfp_rlhf.trainer.data.records import Broken, Metrics, Split
from kfp_rlhf.trainer.data.shapes.dialects import recognise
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
    sources = with_splits_held_out(sources, layout)
    with (
        _rare_collections(),
        contextlib.closing(_Prepared(folder, derive_prompts=not sources.get("prompts"))) as prepared,
    ):
        # The user's own held-out rows come first: every other row is checked against them.
        reserved = set()
        for kind in KINDS:
            for row in _read(sources.get(f"heldout_{kind}", ()), kind, layout, max_dropped):
                reserved.add(row.key)
                prepared.add(kind, row, "heldout")
        for kind in KINDS:
            for row in _read(sources.get(kind, ()), kind, layout, max_dropped):
                if row.record and row.key in reserved:
                    prepared.drop(kind, row, "heldout_overlap")
                else:
                    prepared.add(kind, row, side(row.key, fraction))
    layout.require_found()
    metrics = {kind: prepared.writers[kind].metrics() for kind in KINDS if kind in prepared.writers}
    if empty := [kind for kind in metrics if not metrics[kind]["train"]]:
        console.say(f"No {' or '.join(empty)} are left to train on. Give more data, or hold out less of it.")
    if (fraction or reserved) and (empty := [kind for kind in metrics if not metrics[kind]["heldout"]]):
        console.say(f"No {' or '.join(empty)} are held out. Give more data, or raise the held-out fraction.")
    return metrics


def with_splits_held_out(sources: Mapping[str, Sequence[Source]], layout: Layout) -> dict[str, list[Source]]:
    """Moves the test and validation files of each kind's folders to the held-out settings."""
    heldout = {kind: {each.identity: each for each in sources.get(f"heldout_{kind}", ())} for kind in KINDS}
    training = {kind: [each for each in sources.get(kind, ()) if not each.is_test_split] for kind in KINDS}
    for kind in KINDS:
        splits = [each for each in sources.get(kind, ()) if each.is_test_split]
        if not splits:
            continue
        if not training[kind]:
            raise InputError(
                f"Every file of the {kind}, such as {splits[0].uri}, is named as a test or validation split. To train "
                f"on one, name it as a source of its own. To hold them all out, give them as --heldout-{kind}."
            )
        console.say(f"Holding out {len(splits):,} of the files of {kind} by their names, such as {splits[0].uri}.")
        for source in splits:
            if rows := first_fields(source, layout):  # A published test split often has its answers taken out.
                has_answers = any(recognise(row, kind) for row in rows)
                heldout[kind if has_answers else "prompts"].setdefault(source.identity, source)
            else:  # It has nothing to hold out, and any broken lines still count.
                training[kind].append(replace(source, content=source.identity[1]))
    return training | {f"heldout_{kind}": list(each.values()) for kind, each in heldout.items()}


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Rows make no cycles, and each full garbage collection walks the digests of all the rows so far."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _read(sources: Sequence[Source], kind: str, layout: Layout, max_dropped: float | None) -> Iterator[Row]:
    """The rows of one setting's sources, of which at least one must be usable."""
    if not sources:
        return
    tally = Tally([source.uri for source in sources], kind)
    for row in read_rows(sources, kind, layout):
        tally.add(row)
        yield row
    tally.announce()
    if not tally.usable:
        reasons = tally.reasons()
        raise InputError(
            f"There are no usable {kind} in {tally.name}: "
            + (f"{reasons}. Mend those rows, or give other data." if reasons else "no rows. Give data that has some.")
        )
    tally.require_at_most(max_dropped)


class _Prepared:
    """The output folder while it is being written."""

    def __init__(self, folder: Path, derive_prompts: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.derive_prompts = folder, derive_prompts
        self.writers: dict[str, KindWriter] = {}
        self.dropped = (folder / DROPPED).open("w", encoding="utf-8", errors="backslashreplace")

    def add(self, kind: str, row: Row, split: Split) -> None:
        if row.record is None or not self._writer(kind).add(row.record, split):
            self.drop(kind, row, row.dropped or "duplicate")
        elif self.derive_prompts and kind != "prompts":
            prompt = prompt_of(row.record["messages" if kind == "instructions" else "prompt"])
            if prompt and not self._writer("prompts").add({"prompt": prompt}, split):
                self._writer("prompts").dropped["duplicate"] += 1  # No row of the user's is lost, so none is listed.

    def drop(self, kind: str, row: Row, reason: str) -> None:
        self._writer(kind).dropped[reason] += 1
        entry: Metrics = {"kind": kind, "source": row.source, "place": row.place, "reason": reason}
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
