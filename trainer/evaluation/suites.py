"""Has the candidate and the baseline take the regression suites."""

import functools
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.config.stages.evaluate import EvaluateSettings
from kfp_rlhf.trainer.data import Conversation, Message
from kfp_rlhf.trainer.data.suites import SuiteSource
from kfp_rlhf.trainer.evaluation.cases import CaseSuite
from kfp_rlhf.trainer.evaluation.regression import CaseRow, has_regressed, require_enough_draws, summary
from kfp_rlhf.trainer.evaluation.samples import BASE, BASELINE, CANDIDATE
from kfp_rlhf.trainer.evaluation.side import Side
from kfp_rlhf.trainer.generation.engine import EngineFactory
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel import Strategy

if TYPE_CHECKING:
    from kfp_rlhf.trainer.evaluation.lm_eval_tasks import TaskSuite

_DRAWS = 16


class Suites:
    """All ranks write the replies. Only the first reads the cases, checks the replies and runs lm-eval."""

    def __init__(self, sources: Sequence[SuiteSource], settings: EvaluateSettings, strategy: Strategy) -> None:
        self.settings, self.strategy, self.draws = settings, strategy, settings.suite_draws or _DRAWS
        self.world = strategy.world.patient() if sources else strategy.world
        self.sources = _by_name(sources)
        self._cases: dict[str, CaseSuite] = {}
        self._tasks: dict[str, TaskSuite] = {}
        self._rows: dict[str, list[CaseRow]] = {}
        self.prompts = self.world.from_leader(self._open)

    def answer_cases(self, side: Side, model: LanguageModel, engine_for: EngineFactory, room: int) -> None:
        if self.prompts and side.name != BASE:
            replies = side.write(model, engine_for, room, self.prompts, self.draws)
            self.world.from_leader(functools.partial(self._check, side.name, replies))

    def answer_tasks(self, side: Side) -> None:
        """lm-eval loads the model by itself."""
        if side.name != BASE:
            self.world.from_leader(functools.partial(self._run_tasks, side))

    def results(self) -> tuple[list[Metrics], list[CaseRow]]:
        """Each suite's summary, and the rows to keep. Of a task those are the documents on which the scores differ."""
        return self.world.from_leader(self._results)

    def _open(self) -> list[Conversation]:
        for name, source in self.sources.items():
            if source.task:
                from kfp_rlhf.trainer.evaluation.lm_eval_tasks import TaskSuite

                self._tasks[name] = TaskSuite(source)
            else:
                self._cases[name] = suite = CaseSuite(source, self.settings.function_timeout)
                self._rows[name] = [self._row(name, case, prompt) for case, prompt in suite.cases]
        if prompts := [prompt for suite in self._cases.values() for _, prompt in suite.cases]:
            require_enough_draws(self.draws, len(prompts))
        return prompts

    def _check(self, side: str, replies: list[list[str]]) -> None:
        groups = iter(replies)
        for name, suite in self._cases.items():
            for index, row in enumerate(self._rows[name]):
                faults = suite.faults(index, own := next(groups))
                row[side] = {"replies": own, "faults": faults, "score": fmean(fault is None for fault in faults)}

    def _run_tasks(self, side: Side) -> None:
        for name, task in self._tasks.items():
            device, dtype = self.world.device, self.strategy.dtype
            answers = task.answers(side.pretrained, device, dtype, self.settings.max_prompts)
            new = [self._row(name, case, [Message(role="user", content=prompt)]) for case, prompt, _ in answers]
            for row, (*_, answer) in zip(self._rows.setdefault(name, new), answers, strict=True):
                row[side.name] = answer

    def _results(self) -> tuple[list[Metrics], list[CaseRow]]:
        kept = [row for name in self._cases for row in self._rows[name]]
        for row in kept:
            ours, theirs = (row[side]["faults"].count(None) for side in (CANDIDATE, BASELINE))
            row["regressed"] = has_regressed(ours, theirs, self.draws, len(self.prompts))
        for name in self._tasks:
            kept += [row for row in self._rows[name] if row[CANDIDATE]["score"] != row[BASELINE]["score"]]
        return [summary(name, self._rows[name], len(self.sources)) for name in self.sources], kept

    def _row(self, suite: str, case: str, prompt: Conversation) -> dict[str, Any]:
        return {"suite": suite, "content": self.sources[suite].content, "case": case, "prompt": prompt}


def _by_name(sources: Sequence[SuiteSource]) -> dict[str, SuiteSource]:
    """A suite goes by its file's name, or by its address where two share one. A copy counts once."""
    distinct = {source.content: source for source in sources}.values()
    names = [source.uri.rpartition("/")[2] for source in distinct]
    counts = Counter(names)
    return {name if counts[name] == 1 else source.uri: source for name, source in zip(names, distinct, strict=True)}
