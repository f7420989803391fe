"""The prompts that a model and all its ancestors were trained on. An artifact keeps their hashes, and no text."""

import hashlib
import io
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kfp_rlhf.trainer.config import KINDS, PROMPTS, STAGES, Use
from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.data.inputs import DataInput, PreparedData
from kfp_rlhf.trainer.data.questions import pattern, question, wording
from kfp_rlhf.trainer.data.records import Conversation, Record, prompts_and_good_replies
from kfp_rlhf.trainer.data.split import side, text_key
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store import TRAINED_PROMPTS, Artifact

_NO_ANSWER = 0
_AGREEING = 0.9  # Questions of one pattern are one question if this share of them has the same answer.


class PromptHashes(NamedTuple):
    question: int
    pattern: int
    answer: int

    @classmethod
    def of(cls, prompt: Conversation, good_reply: str | None) -> Self:
        asked = question(prompt) or " ".join(turn["content"] for turn in prompt)
        # A later reply does not answer the first question.
        is_answer = good_reply is not None and all(turn["role"] != "assistant" for turn in prompt)
        answer = _hash(wording(str(good_reply))) if is_answer else _NO_ANSWER
        return cls(_hash(wording(asked)), _hash(pattern(asked)), answer)


@dataclass(frozen=True)
class TrainedPrompts:
    hashes: NDArray[np.uint64]  # [N, 3], each row a `PromptHashes`.
    unknown: tuple[str, ...] = ()  # Artifacts that kept no hashes, and whose data is gone.

    @classmethod
    def of_records(cls, records: Iterable[Record]) -> Self:
        found = (each for record in records for each in prompts_and_good_replies(record))
        rows = (PromptHashes.of(prompt, reply and Answer.of(reply)) for prompt, reply in found if prompt)
        return cls(np.fromiter(itertools.chain.from_iterable(rows), np.uint64).reshape(-1, 3))

    @classmethod
    def of_models(cls, uris: Iterable[str]) -> Self:
        """Nothing is known of a model that is no artifact."""
        parts, seen, waiting = [], set(), list(uris)
        while waiting:
            if (artifact := Artifact.at(waiting.pop())) is None or artifact.uri in seen:
                continue
            seen.add(artifact.uri)
            if artifact.files(TRAINED_PROMPTS):
                parts.append(cls._read(artifact))
                continue
            inputs = artifact.manifest.inputs
            waiting += [
                x.uri for name in STAGES[artifact.manifest.stage].marked(Use.MODEL) for x in inputs.get(name, [])
            ]
            try:
                parts.append(cls.of_records(_trained_on_without_hashes(artifact)))
            except InputError:
                parts.append(cls(cls.of_records([]).hashes, (artifact.uri,)))
        return cls.of_records([]).joined(*parts)

    def joined(self, *others: Self) -> Self:
        hashes = np.unique(np.concatenate([each.hashes for each in (self, *others)]), axis=0)
        return type(self)(hashes, tuple(sorted({uri for each in (self, *others) for uri in each.unknown})))

    def write(self, folder: Path) -> None:
        columns = dict(zip(PromptHashes._fields, self.hashes.T, strict=True))
        table = pa.table(columns, metadata={"unknown": json.dumps(self.unknown)})
        pq.write_table(table, folder / TRAINED_PROMPTS, use_dictionary=False)

    def identify(self, prompts: Sequence[PromptHashes]) -> list[tuple[int, bool]]:
        """For each prompt, a number that all which ask the same thing share, and whether training saw that."""
        patterns = np.array([prompt.pattern for prompt in prompts], np.uint64)
        questions = np.array([prompt.question for prompt in prompts], np.uint64)
        related = self.hashes[np.isin(self.hashes[:, 1], patterns) | np.isin(self.hashes[:, 0], questions)]
        trained = [PromptHashes(*row) for row in related.tolist()]

        answers: dict[int, Counter[int]] = defaultdict(Counter)
        for each in {*trained, *prompts}:
            if each.answer != _NO_ANSWER:
                answers[each.pattern][each.answer] += 1
        alike = {key for key, n in answers.items() if max(n.values()) >= max(2, _AGREEING * n.total())}
        names = {each.question: each.pattern for each in sorted({*trained, *prompts}) if each.pattern in alike}
        seen = {names.get(each.question, each.question) for each in trained}
        return [(name := names.get(each.question, each.question), name in seen) for each in prompts]

    @classmethod
    def _read(cls, artifact: Artifact) -> Self:
        table = pq.read_table(io.BytesIO(artifact.read(TRAINED_PROMPTS)))
        hashes = np.stack([table[name].to_numpy() for name in PromptHashes._fields], axis=1)
        return cls(hashes, tuple(json.loads(table.schema.metadata[b"unknown"])))


def _trained_on_without_hashes(artifact: Artifact) -> Iterator[Record]:
    """Reads the data of an artifact of format 1. It split a raw file by the whole of each first user turn."""
    for entry in artifact.manifest.inputs.get("data", []):
        data = DataInput.find(entry.uri, (), heldout_fraction=0)
        if isinstance(data, PreparedData):
            for kind in filter(data.has, KINDS):
                yield from data.records(kind, "train")
            continue
        for record in data.records(PROMPTS, "train"):
            first = next((turn["content"] for turn in record["prompt"] if turn["role"] == "user"), "")
            if side(text_key(first), artifact.manifest.settings["heldout_fraction"]) == "train":
                yield record


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
