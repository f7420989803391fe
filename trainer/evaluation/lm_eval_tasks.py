"""A task of lm-evaluation-harness as a suite. Its cases are the task's documents."""

import copy
import math
import numbers
from statistics import fmean
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM

from kfp_rlhf.trainer.data.suites import SuiteSource
from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line, suggest
from kfp_rlhf.trainer.models.pretrained import Pretrained

_BATCH = 8


class TaskSuite:
    def __init__(self, source: SuiteSource) -> None:
        """Loads the task and its data, so that a mistake in it shows before any weights load."""
        self.source, self.manager = source, TaskManager(include_defaults=isinstance(source.task, str))
        if isinstance(source.task, str) and source.task not in self.manager.all_tasks:
            raise InputError(
                f"lm-eval has no task '{source.task}'. {suggest(source.task, self.manager.all_tasks)[:200]}"
            )
        try:
            tasks = self.manager.load([copy.deepcopy(source.task)])["tasks"]
        except Exception as error:
            raise self._failed(error) from None
        if any(task.config.unsafe_code for task in tasks.values()):
            raise InputError(f"The suite {source.uri} would run code that a model wrote, and no task may.")

    def answers(self, pretrained: Pretrained, device: torch.device, dtype: torch.dtype, limit: int | None) -> list[Any]:
        """For each document: its name, its prompt, and the model's replies and score."""
        model, _ = pretrained.load(AutoModelForCausalLM)
        if not pretrained.brings(AutoModelForCausalLM):
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")  # lm-eval pads its batches.
        try:
            tokenizer = copy.deepcopy(pretrained.tokenizer)  # lm-eval may add a token to it.
            length = pretrained.renderer.max_length
            harness = HFLM(model.to(device, dtype), tokenizer=tokenizer, batch_size=_BATCH, max_length=length)
            tasks = [copy.deepcopy(self.source.task)]
            results = simple_evaluate(harness, tasks=tasks, task_manager=self.manager, limit=limit, bootstrap_iters=0)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self._failed(error) from None
        return [answer for task in sorted(results["samples"]) for answer in self._of_task(task, results)]

    def _of_task(self, task: str, results: Any) -> list[Any]:
        """Reads the task's first metric that is a mean over documents, since only such a one can be paired."""
        samples = results["samples"][task]
        samples = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
        for metric in samples[0]["metrics"]:
            values, whole = [each[metric] for each in samples], results["results"][task]
            if not all(isinstance(value, numbers.Real) or type(value).__name__ == "bool" for value in values):
                continue
            if math.isclose(fmean(values), whole.get(f"{metric},{samples[0]['filter']}", math.nan), abs_tol=1e-6):
                sign = -1 if results["higher_is_better"][task].get(metric) is False else 1
                return [
                    (
                        f"{task}, document {each['doc_id']}, {metric}",
                        str(each["arguments"][0][0]),
                        {"replies": [", ".join(map(str, each["filtered_resps"]))], "score": sign * float(each[metric])},
                    )
                    for each in samples
                ]
        raise InputError(f"The suite {self.source.uri}: no metric of {task} is a mean over its documents, as acc is.")

    def _failed(self, error: Exception) -> RlhfError:
        kind = RlhfError if isinstance(error, OSError) else InputError  # It may fetch its data from the hub.
        return kind(f"lm-eval cannot run the suite {self.source.uri}: {type(error).__name__}: {first_line(error)}.")
