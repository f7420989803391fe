"""Clean raw sources, and split them so that no held-out prompt is trained on in any kind of data.

A line of dropped.jsonl has a row's `kind`, `source`, `place` and `reason`, and may have its `fault` and the `row`.
For each kind, the metrics have `train`, `heldout`, `dropped` by reason, and `read`, which is their sum less the rows
`repeated` by a weight. A ranking counts once for each of its pairs. Prompts from the other kinds are marked `derived`.
"""

import contextlib
import functools
import gc
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kfp_rlhf.trainer.config import HELDOUT, KINDS, PROMPTS, Metrics, ReadOptions, as_flags
from kfp_rlhf.trainer.data.clean import first_fields, read_rows
from kfp_rlhf.trainer.data.dislikes import Dislikes
from kfp_rlhf.trainer.data.records import Broken, Record, Split, prompts_and_good_replies
from kfp_rlhf.trainer.data.row_counts import RowCounts
from kfp_rlhf.trainer.data.rows import Row
from kfp_rlhf.trainer.data.shapes.dialects import recognise
from kfp_rlhf.trainer.data.sources import Source
from kfp_rlhf.trainer.data.split import side
from kfp_rlhf.trainer.data.writer import KindWriter, OtherColumns
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log, quiet
from kfp_rlhf.trainer.store import DROPPED, HELDOUT_SOURCES, to_json

_MOST_SLICES = 20  # A folder of more held-out files than this is one slice.
_NAMING_MARKS = as_flags("rating=KEY", "edited_content=KEY", "regenerated_from=KEY")
_LISTED_WITHOUT_TEXT = ("duplicate", "stale", "sampled_out")


def prepare_data(
    sources: Mapping[str, Sequence[Source]],
    fraction: float,
    folder: Path,
    options: ReadOptions | None = None,
    max_dropped: float | None = None,
) -> Metrics:
    """`sources` are keyed as in the settings: by kind, or by `heldout_` and a kind."""
    options, dislikes = options or ReadOptions(), Dislikes()
    prepared = _prepare(sources, fraction, folder, options, max_dropped, dislikes)
    if dislikes.came_too_late:
        log.info("Some replies are disliked only in a later row, so the data is read again to leave them out.")
        with quiet():
            prepared = _prepare(sources, fraction, folder, options, max_dropped, dislikes)
    options.require_found()
    metrics = {kind: prepared.writers[kind].metrics() for kind in KINDS if kind in prepared.writers}
    if empty := [kind for kind in metrics if not metrics[kind]["train"]]:
        log.info(f"No {' or '.join(empty)} are left to train on. Give more data, or hold out less of it.")
    if (fraction or prepared.reserved) and (empty := [kind for kind in metrics if not metrics[kind]["heldout"]]):
        log.info(f"No {' or '.join(empty)} are held out. Give more data, or raise the held-out fraction.")
    return metrics


def _prepare(
    sources: Mapping[str, Sequence[Source]],
    fraction: float,
    folder: Path,
    options: ReadOptions,
    max_dropped: float | None,
    dislikes: Dislikes,
) -> "_Prepared":
    row_counts = {
        setting: RowCounts([source.uri for source in files], setting.removeprefix(HELDOUT))
        for setting, files in sources.items()
        if files
    }
    splits = {kind: named_splits(sources, kind, options) for kind in KINDS}
    read = functools.partial(read_rows, options=options, dislikes=dislikes)
    with _rare_collections(), _Prepared(folder, not sources.get(PROMPTS), _slice_names(sources)) as prepared:
        for kind in KINDS:  # Held-out rows come first: every other row is checked against them.
            if counts := row_counts.get(HELDOUT + kind):
                prepared.hold_out(kind, _checked(read(sources[HELDOUT + kind], kind), counts, max_dropped))
            for read_as, files in splits[kind].items():
                prepared.hold_out(read_as, row_counts[kind].counting(read(files, read_as)))
        for kind in filter(row_counts.get, KINDS):
            training = [source for source in sources[kind] if not source.is_test_split]
            weights = {source.uri: source.mix.weight for source in training}
            for row in _checked(read(training, kind), row_counts[kind], max_dropped):
                if row.record and row.key in prepared.reserved:
                    prepared.drop(kind, row, "heldout_overlap")
                else:
                    split = side(row.key, fraction)
                    prepared.add(kind, row, split, weights[row.source] if split == "train" else 1)
    return prepared


def named_splits(sources: Mapping[str, Sequence[Source]], kind: str, options: ReadOptions) -> dict[str, list[Source]]:
    """The test and validation files of a kind's folders, by the kind to read them as."""
    splits = [each for each in sources.get(kind, ()) if each.is_test_split]
    if not splits:
        return {}
    if len(splits) == len(sources[kind]):
        raise InputError(
            f"Every file of the {kind}, such as {splits[0].uri}, is named as a test or validation split. To train "
            f"on one, name it as a source of its own. To hold them all out, give them as --heldout-{kind}."
        )
    log.info(f"Holding out {len(splits):,} of the files of {kind} by their names, such as {splits[0].uri}.")
    given = {each.identity for each in sources.get(HELDOUT + kind, ())}
    found: dict[str, list[Source]] = {}
    for source in splits:
        if source.identity not in given:
            rows = first_fields(source, options)  # A published test split often has its answers taken out.
            has_answers = not rows or any(recognise(row, kind) for row in rows)
            found.setdefault(kind if has_answers else PROMPTS, []).append(source)
    return found


def _slice_names(sources: Mapping[str, Sequence[Source]]) -> dict[str, str]:
    """For each file, the name of its slice in an evaluation: its own if it is held out whole, or else its folder's."""
    addresses: dict[str, str] = {}
    for setting, files in sources.items():
        groups: dict[tuple[int, bool], list[str]] = defaultdict(list)
        for source in files:
            groups[source.group, setting.startswith(HELDOUT) or source.is_test_split].append(source.uri)
        for (_, is_heldout), uris in groups.items():
            folder = _shared_folder(uris)
            is_apart = len(uris) <= (_MOST_SLICES if is_heldout else 1)
            addresses |= {uri: uri if is_apart else folder for uri in uris}
    shared = len(_shared_folder([address.rstrip("/") for address in addresses.values()]))
    return {uri: address[shared:] for uri, address in addresses.items()}


def _shared_folder(addresses: list[str]) -> str:
    shared = os.path.commonprefix(addresses)  # noqa: RUF071 (commonpath would make one slash of a URI's two)
    return shared[: shared.rfind("/") + 1]


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Collects garbage less often. Rows make no cycles, and a full collection walks the digests of all of them."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _checked(rows: Iterator[Row], counts: RowCounts, max_dropped: float | None) -> Iterator[Row]:
    """Yields a setting's rows, of which one must be usable. `counts` may hold its test splits' rows already."""
    before = counts.usable
    yield from counts.counting(rows)
    counts.report()
    if counts.usable == before:
        reasons, advice = counts.reasons(), "Mend those rows, or give other data."
        if counts.dropped.keys() & ("unrated", "single_reply") and counts.not_read():
            advice = f"If a key holds ratings or edits, name it, as in {_NAMING_MARKS}.{counts.not_read()}"
        raise InputError(
            f"There are no usable {counts.kind} in {counts.name}: "
            + (f"{reasons}. {advice}" if reasons else "no rows. Give data that has some.")
        )
    counts.require_at_most(max_dropped)


class _Prepared(contextlib.AbstractContextManager["_Prepared"]):
    """The output folder while it is being written."""

    def __init__(self, folder: Path, derive_prompts: bool, slices: Mapping[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.derive_prompts, self.slices = folder, derive_prompts, slices
        self.heldout_sources: dict[str, list[list[Any]]] = defaultdict(list)  # By kind, runs of [slice, rows].
        self.writers: dict[str, KindWriter] = {}
        self.reserved: set[bytes] = set()  # The keys of the rows that the user holds out.
        self.other_columns = OtherColumns()
        self.dropped = (folder / DROPPED).open("w", encoding="utf-8", errors="backslashreplace")

    def hold_out(self, kind: str, rows: Iterator[Row]) -> None:
        for row in rows:
            self.reserved.add(row.key)
            self.add(kind, row, "heldout")

    def add(self, kind: str, row: Row, split: Split, weight: float = 1) -> None:
        if row.record is None:
            return self.drop(kind, row, str(row.dropped))
        if not (copies := self._write(kind, row.record, row, split, weight)):
            return self.drop(kind, row, "duplicate" if copies is None else "sampled_out")
        for reason in row.left_out:
            self.writers[kind].left_out[reason] += 1
        if self.derive_prompts and kind != PROMPTS:
            for prompt, _ in prompts_and_good_replies(row.record):
                if prompt and not self._write(PROMPTS, {"prompt": prompt}, row, split, copies):
                    self._writer(PROMPTS).dropped["duplicate"] += 1  # No row of the user's is lost, so none is listed.
        return None

    def drop(self, kind: str, row: Row, reason: str) -> None:
        self._writer(kind).dropped[reason] += 1
        entry: Metrics = {"kind": kind, "source": row.source, "place": row.place, "reason": reason}
        if row.fault:
            entry["fault"] = row.fault
        if isinstance(row.raw, Broken):
            entry["row"] = row.raw.text
        elif reason not in _LISTED_WITHOUT_TEXT:  # JSON has no dates, bytes or NaN, so those become text.
            entry["row"] = json.loads(json.dumps(row.raw, default=str), parse_constant=str)
        print(json.dumps(entry, ensure_ascii=False), file=self.dropped)

    def __exit__(self, failure: object, *_: object) -> None:
        with self.dropped, contextlib.closing(self.other_columns):
            for writer in self.writers.values():
                writer.close()
            if not failure:
                self.other_columns.append_to(self.folder / PROMPTS)
                (self.folder / HELDOUT_SOURCES).write_text(to_json(self.heldout_sources), encoding="utf-8")

    def _write(self, kind: str, record: Record, row: Row, split: Split, weight: float) -> int | None:
        """As `KindWriter.add`. A prompt keeps the other columns of its first row."""
        writer = self.writers.get(kind) or self._writer(kind)
        copies = writer.add(record, split, weight)
        if copies and split == "heldout":
            runs = self.heldout_sources[kind]
            if not runs or runs[-1][0] != self.slices[row.source]:
                runs.append([self.slices[row.source], 0])
            runs[-1][1] += 1
        if copies and kind == PROMPTS and row.others and isinstance(row.raw, dict):
            for number in range(writer.files[split].rows - copies, writer.files[split].rows):
                self.other_columns.add({name: row.raw[name] for name in row.others}, split, number)
        return copies

    def _writer(self, kind: str) -> KindWriter:
        if kind not in self.writers:
            self.writers[kind] = KindWriter(self.folder, kind)
        return self.writers[kind]
