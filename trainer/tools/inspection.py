"""Data as a model will see it: some rows token by token, and the lengths of many. No weights are loaded."""

import bisect
import copy
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kfp_rlhf.trainer.config import KINDS, PROMPTS, Metrics
from kfp_rlhf.trainer.config.commands import InspectSettings
from kfp_rlhf.trainer.data import Conversation, Example, PreparedData, Record, Unusable, find_prepared, open_source
from kfp_rlhf.trainer.data.clean import Row, detect_kind, read_rows
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.stages.reward import render_pair

_SIDES = ("chosen", "rejected")
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def inspect(settings: InspectSettings) -> Metrics:
    kind, rows = _first_rows(settings)
    if not rows:
        raise InputError(f"{settings.data} holds no rows. Give data that has some.")
    renderer = Pretrained(ModelSource.find(settings.model), settings.max_length, settings.chat_template).renderer
    unlimited = copy.copy(renderer)
    unlimited.max_length = 1 << 40
    room = renderer.max_length - (settings.max_new_tokens if kind == PROMPTS else 0)

    shown: list[Metrics] = []
    lengths: list[int] = []
    dropped: Counter[str] = Counter()
    cut = 0
    for row in rows[: settings.max_rows]:
        try:
            if row.record is None:
                raise Unusable(str(row.dropped))
            conversations = _conversations(row.record)
            if any(renderer.is_far_too_long(each, room) for each in conversations):
                length = max(map(renderer.length, conversations))
            else:
                sequences = _sequences(unlimited, row.record, settings)
                length = max(map(len, sequences.values()))
            lengths.append(length)
            if length > room:
                sequences = _sequences(renderer, row.record, settings)
                cut += 1
        except Unusable as fault:
            dropped[fault.reason] += 1
            continue
        if len(shown) < settings.rows:
            views = {name: _view(renderer, sequence) for name, sequence in sequences.items()}
            shown.append({"place": row.place, "length": length, "cut": length > room, "sequences": views})
    return {
        "kind": kind,
        "shapes": dict(Counter(row.shape for row in rows[: settings.max_rows])),
        "read": min(len(rows), settings.max_rows),
        "has_more": len(rows) > settings.max_rows,
        "max_length": renderer.max_length,
        "room": room,
        "cut": cut,
        "dropped": dict(dropped.most_common()),
        **_distribution(sorted(lengths), room),
        "rows": shown,
    }


def _first_rows(settings: InspectSettings) -> tuple[str, list[Row]]:
    """The kind of data, and one row more than is measured."""
    kind: str
    if artifact := find_prepared(settings.data):
        held = [each for each in KINDS if artifact.files(f"{each}/")]
        kind = settings.kind or held[0]
        records = itertools.islice(PreparedData(artifact, [kind]).records(kind, "train"), settings.max_rows + 1)
        return kind, [Row(f"{kind}/train.parquet, row {n}", "prepared data", each) for n, each in enumerate(records, 1)]
    source, options = open_source(settings.data), settings.options()
    kind = settings.kind or detect_kind(source, options)
    rows = list(itertools.islice(read_rows(source, kind, options), settings.max_rows + 1))
    options.require_found()
    return kind, rows


def _conversations(record: Record) -> list[Conversation]:
    if "chosen" in record:
        return [record["prompt"] + record[side] for side in _SIDES]
    return [record["messages"] if "messages" in record else record["prompt"]]


def _sequences(renderer: Renderer, record: Record, settings: InspectSettings) -> dict[str, Example]:
    """What the stage that reads this kind of record makes of it. Of a pair, the replies count as trained."""
    if "messages" in record:
        return {"conversation": renderer.example(record["messages"], settings.train_on)}
    if "chosen" in record:
        pair = render_pair(renderer, record)
        return {side: Example.of(pair.prompt, reply) for side, reply in zip(_SIDES, pair.replies, strict=True)}
    return {"prompt": Example.of(renderer.prompt(record["prompt"], settings.max_new_tokens).ids, [])}


def _view(renderer: Renderer, sequence: Example) -> dict[str, Any]:
    """The ids, and their text in spans. A span is decoded after those before it, which decide its leading space."""
    spans, end, before = [], 0, ""
    marks = zip(sequence.mask, (id_ in renderer.control_ids for id_ in sequence.ids), strict=True)
    for (trained, control), tokens in itertools.groupby(marks):
        end += len(list(tokens))
        text = str(renderer.tokenizer.decode(sequence.ids[:end], clean_up_tokenization_spaces=False))
        spans.append({"text": text[len(before) :], "trained": trained, "control": control})
        before = text
    return {"ids": sequence.ids, "trained": sequence.mask, "spans": spans}


def _distribution(lengths: Sequence[int], room: int) -> Metrics:
    """The percentiles and histogram of sorted lengths. The bins double, and one of them ends at `room`."""
    if not lengths:
        return {"lengths": {}, "histogram": []}
    ends = sorted({room >> shift for shift in range(5)} - {0})
    while ends[-1] < lengths[-1]:
        ends.append(2 * ends[-1])
    histogram = [
        {"from": low + 1, "to": high, "rows": bisect.bisect(lengths, high) - bisect.bisect(lengths, low)}
        for low, high in itertools.pairwise([0, *ends])
    ]
    ranks = {name: max(1, math.ceil(percent * len(lengths) / 100)) for name, percent in _PERCENTILES.items()}
    return {"lengths": {name: lengths[rank - 1] for name, rank in ranks.items()}, "histogram": histogram}
