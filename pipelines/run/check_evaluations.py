"""The part of `rlhf check` that asks each judge's endpoint a question, and loads each suite."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.config.judges import is_endpoint
from kfp_rlhf.trainer.config.stages.evaluate import EvaluateSettings
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.evaluation.cases import CaseSuite
from kfp_rlhf.trainer.evaluation.regression import require_enough_draws
from kfp_rlhf.trainer.rewards.judge_prompt import read_rubric
from kfp_rlhf.trainer.rewards.llm_judge import probe
from kfp_rlhf.trainer.runtime.job import InputFinder


def check_evaluations(recipe: Recipe, root: str, find: InputFinder, for_cluster: bool) -> Iterator[str]:
    """A cluster's pods may have a key, a network or a package that this machine lacks."""
    sections = {recipe.steps[name].section: request.settings for name, request in recipe.requests(root).items()}
    for settings in sections.values():
        if isinstance(settings, EvaluateSettings):
            if is_endpoint(settings.judge):
                yield _judge(settings, find, for_cluster)
            yield from _suites(settings, find, for_cluster)


def _judge(settings: EvaluateSettings, find: InputFinder, for_cluster: bool) -> str:
    if for_cluster and settings.key_variable and settings.key_variable not in os.environ:
        return f"Warning: the judge {settings.judge} was not asked. Export {settings.key_variable} for that."
    try:
        probe(settings, read_rubric(find.texts(settings).get("judge_rubric")))
    except RlhfError as error:
        if isinstance(error, InputError) or not for_cluster:
            raise
        return f"Warning: {error} It may be that only the pods can reach it."
    return f"The judge {settings.judge_model} at {settings.judge} gives verdicts."


def _suites(settings: EvaluateSettings, find: InputFinder, for_cluster: bool) -> Iterator[str]:
    cases = 0
    for source in map(find.suite, settings.suite):
        if (source.function and for_cluster) or (source.task and not find_spec("lm_eval")):
            yield f"Warning: the suite {source.uri} was not loaded. Only its job does that."
        elif source.task:
            from kfp_rlhf.trainer.evaluation.lm_eval_tasks import TaskSuite

            TaskSuite(source)
            yield f"lm-eval loads the suite {source.uri}."
        else:
            cases += (count := len(CaseSuite(source, settings.function_timeout).cases))
            yield f"The suite {source.uri} has {count:,} cases."
    if cases and settings.suite_draws:
        require_enough_draws(settings.suite_draws, cases)
