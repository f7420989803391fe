"""A row of an evaluation's samples.jsonl. The promotion gate is worked out from these rows."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.evaluation.statistics import means_by
from kfp_rlhf.trainer.rewards import Completion

# A row's keys:
#   prompt, columns, source         the messages, the row's other columns, and its slice
#   question, trained_on, judged    a number that prompts share if they ask the same, and whether each saw it
#   reference, reference_kind       the good reply if there is one, and the kind of data that it is from
#   candidate, baseline, base       each model's reply, with NAME_score, NAME_scores, NAME_message and NAME_completion
#   replies                         by model: tokens, stopped, control_tokens, suits_another_prompt, recall, cosine
#   against                         by rival: margin, controlled_margin, forgotten_words
Sample = dict[str, Any]

CANDIDATE, BASELINE, BASE = "candidate", "baseline", "base"
WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)  # Chinese and Japanese have no spaces.


def words(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def stored_answer(name: str, answer: Answer) -> Sample:
    """The keys of a sample for one reply. Its parts are kept only if it has reasoning or tool calls."""
    return {name: str(answer)} | ({} if answer.is_only_text else {f"{name}_message": answer.message})


def answer_of(sample: Sample, name: str) -> Answer:
    answer = Answer.of(sample.get(f"{name}_message") or sample[name])
    return Completion.sampled(answer, **written) if (written := sample.get(f"{name}_completion")) else answer


def is_cut_thought(sample: Sample, side: str) -> bool:
    return not sample["replies"][side]["stopped"] and answer_of(sample, side).is_only_thought


def by_question(samples: Iterable[Sample], value: Callable[[Sample], float | None]) -> list[float]:
    """One mean for each distinct prompt that has a value."""
    return means_by((sample["question"], found) for sample in samples if (found := value(sample)) is not None)
