"""Evaluating a live trainer on the held-out rows, in the job and in `expspec eval`."""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any, cast

import torch
from accelerate.utils import gather_object

from expspec.core.errors import ExpspecError
from expspec.core.secrets import redact_error, redact_text
from expspec.features.evaluation.heldout import label_of, normalised, question_and_answer, text_of
from expspec.features.evaluation.runtime.generation import HeldOutGenerator, Losses, isolated_eval, row_kinds
from expspec.features.evaluation.scores import Evaluation, Item, as_score
from expspec.features.evaluation.settings import MATCHERS, Scoring
from expspec.runtime.compat.types import SftTrainer, Trainer
from expspec.runtime.dataset.columns import as_dataset
from expspec.runtime.failures import UserCodeError
from expspec.runtime.job import Build, Job
from expspec.runtime.setup.data import load_rows
from expspec.runtime.setup.rewards import Rewards, bound
from expspec.runtime.smoke.feature import held_out_rows
from expspec.sources.rows import Row

KEPT_CHARACTERS = 4000
Result = Mapping[str, Any]
"""An answer's `score`, and perhaps its `completion`, its `extra` measures and each of its `rewards`."""


class ScorerFailed(ExpspecError):
    """A scorer failed. It is raised on every rank, whichever rank it failed on."""


class Evaluator:
    """Scores each held-out set. `sets` has their rows by name, the main set's first and under None."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer = job, trainer
        self.scoring = Scoring.of(job.plan.contract)
        self.settings = self.scoring.settings
        self.batch_size = self.settings.batch_size or job.plan.batch.micro
        self.sets = {own.dataset: held_out_rows(job, load_rows(job, own.field)) for own in self.scoring.every_set}
        self._measure: Callable[[str | None], dict[int, Result]] = self._played
        with isolated_eval(trainer, job.spec.seed):  # importing a scorer may seed a generator, or draw from one
            if self.scoring.kind == "loss":
                self.losses = {name: Losses(cast(SftTrainer, trainer), rows) for name, rows in self.sets.items()}
                self._measure = self._losses
            elif self.scoring.generates:
                self.generator = HeldOutGenerator(trainer, self.scoring.max_tokens, self.settings.temperature)
                self.questions = {name: as_dataset(list(map(_as_question, rows))) for name, rows in self.sets.items()}
                self.scorer, self.rewards = self._scorer(), self._rewards()
                self._measure = self._answered

    def evaluate(self, step: int, dataset: str | None = None) -> Evaluation:
        """Every rank calls this, and gets the same result."""
        with isolated_eval(self.trainer, self.job.spec.seed):
            results = self._measure(dataset)
        count, items = self.scoring.answers_per_row, []
        for number, row in enumerate(self.sets[dataset]):
            items.append(self._item(number, row, [results.get(number * count + i, {}) for i in range(count)]))
        device = self.trainer.accelerator.device
        seen = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        scoring = replace(self.scoring, dataset=dataset)
        return Evaluation(step, scoring.name, items, scoring.setup, scoring.lower_is_better, device=seen)

    def _item(self, number: int, row: Row, answers: Sequence[Result]) -> Item:
        settings = self.settings
        name, category, group = (label_of(row.get(c or "")) for c in (settings.id, settings.category, settings.group))
        scores, completion = [as_score(answer.get("score")) for answer in answers], answers[0].get("completion")
        return Item(
            id=name or str(number + 1),
            score=_mean(scores),
            category=category,
            group=group,
            completion=None if completion is None else redact_text(text_of(completion))[:KEPT_CHARACTERS],
            extra={key: value for key, value in _means(answers, "extra").items() if value is not None},
            samples=scores if len(scores) > 1 else (),
            rewards=_means(answers, "rewards"),
        )

    def _asked(self, dataset: str | None) -> list[int]:
        """The row of each answer to sample. Results are numbered by their position in this list."""
        return [number for number in range(len(self.sets[dataset])) for _ in range(self.scoring.answers_per_row)]

    def _played(self, dataset: str | None) -> dict[int, Result]:
        assert self.job.held_out_scorer is not None, "the environment has set it"
        return dict(enumerate(self.job.held_out_scorer([self.sets[dataset][row] for row in self._asked(dataset)])))

    def _losses(self, dataset: str | None) -> dict[int, Result]:
        return {number: {"score": loss} for number, loss in gather_object(list(self.losses[dataset].measure().items()))}

    def _answered(self, dataset: str | None) -> dict[int, Result]:
        asked, kinds = self._asked(dataset), row_kinds(self.sets[dataset])
        questions = self.questions[dataset].select(asked)
        own, failure = dict[int, Result](), None
        for answers, given in self._batches(questions, [kinds[row] for row in asked]):
            try:
                own |= {} if failure else self._judged(questions, answers, given)
            except UserCodeError as error:
                failure = str(error)
            except Exception as error:
                failure = f"The scorer `{self.scoring.name}` failed with {redact_error(error)}"
        shares, failures = zip(*gather_object([(own, failure)]), strict=True)
        if cause := next(filter(None, failures), None):
            rows = f"the held-out rows of {dataset}" if dataset else "the held-out rows"
            raise ScorerFailed(f"On {rows}: {cause}", fix="Fix that function.")
        return {number: result for share in shares for number, result in share.items()}

    def _batches(self, questions: Any, kinds: list[bool]) -> Iterator[tuple[dict[int, list[int]], dict[str, Any]]]:
        """This rank's answers by batch, each with the keywords that replace the usual ones if tools were called."""
        if self.job.held_out_with_tools:
            yield from self.job.held_out_with_tools(self.generator.config, questions, kinds, self.batch_size)
            return
        answers = sorted(self.generator.answer(questions, kinds, self.batch_size).items())
        for start in range(0, len(answers), self.batch_size):
            yield dict(answers[start : start + self.batch_size]), {}

    def _scorer(self) -> Callable[..., Any] | None:
        """The function that scores an answer, or None where the score is the weighted sum of the rewards."""
        job, scorer = self.job, self.settings.scorer
        if self.scoring.kind in MATCHERS:
            return _exact_match if self.scoring.kind == "exact_match" else _contains
        if scorer and scorer.function:
            as_text = job.spec.prompt is not None and not job.held_out_with_tools and self._rows_are_text()
            return bound(job.function("eval.scorer"), scorer.args, scorer.symbol, as_text=as_text, field="eval.scorer")
        return None

    def _rewards(self) -> list[tuple[Callable[..., Any], float]]:
        """The rewards to report, and their weights.

        A reward class's instance is copied, so that training's is not affected.
        """
        job = self.job
        if self.scoring.kind != "reward" and not self.settings.rewards:
            return []
        assert job.spec.grpo is not None
        rewards = Rewards(job)
        rewards.configure(Build({}))
        return list(zip(rewards.functions, (reward.weight for reward in job.spec.grpo.rewards), strict=True))

    def _rows_are_text(self) -> bool:
        """Whether the rows were plain text before the system prompt was added."""
        return isinstance(self.job.pinned.first_row("data.eval").get("prompt"), str)

    def _judged(self, questions: Any, answers: dict[int, list[int]], given: dict[str, Any]) -> dict[int, Result]:
        rows = [questions[number] for number in answers]
        texts = [self.generator.text(tokens) for tokens in answers.values()]
        is_text = isinstance(rows[0]["prompt"], str)
        extra: dict[str, list[Any]] = {}
        keywords = {name: [row[name] for row in rows] for name in rows[0] if name != "prompt"} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": texts if is_text else [[{"role": "assistant", "content": text}] for text in texts],
            "completion_ids": list(answers.values()),
            "trainer_state": self.trainer.state,
            "log_extra": lambda name, values: extra.update({name: list(values)}),
            "log_metric": lambda name, value: None,
            **given,
        }
        scores = _called(self.scorer, keywords) if self.scorer else None
        columns = [(function.__name__, _called(function, keywords), weight) for function, weight in self.rewards]
        results: dict[int, Result] = {}
        for index, number in enumerate(answers):
            parts = [score * weight for _, column, weight in columns if (score := column[index]) is not None]
            results[number] = {
                "score": scores[index] if scores is not None else sum(parts) if parts else None,
                "completion": texts[index],
                "extra": {name: values[index] for name, values in extra.items() if len(values) == len(rows)},
                "rewards": {name: column[index] for name, column, _ in columns},
            }
        return results


def _mean(values: Iterable[Any]) -> float | None:
    """The mean of the finite numbers among the values."""
    numbers = [score for value in values if isinstance(value, Real) and (score := as_score(value)) is not None]
    return fmean(numbers) if numbers else None


def _means(answers: Sequence[Result], key: str) -> dict[str, float | None]:
    """The mean over a row's answers of each figure under a key of their results."""
    tables = [answer.get(key) or {} for answer in answers]
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: _mean(table.get(name) for table in tables) for name in names}


def _as_question(row: Row) -> Row:
    """The row as a prompt. Its answer moves to `reference`, unless the data has that column."""
    question, answer = question_and_answer(row)
    rest = {name: value for name, value in row.items() if name not in ("messages", "completion")}
    return {"reference": None if answer is None else text_of(answer), **rest, "prompt": question}


def _called(function: Callable[..., Any], keywords: Mapping[str, Any]) -> list[float | None]:
    scores = function(**keywords)
    if inspect.iscoroutine(scores):
        scores = asyncio.run(scores)
    return [None if isinstance(score, str) and not score.strip() else as_score(score) for score in scores]


def _exact_match(completions: list[Any], reference: list[Any], **_: Any) -> list[bool | None]:
    return _matched(completions, reference, lambda answer, wanted: answer == wanted)


def _contains(completions: list[Any], reference: list[Any], **_: Any) -> list[bool | None]:
    """Whether the answer contains the reference as whole words, so that 17 does not contain 7."""
    return _matched(
        completions, reference, lambda answer, wanted: bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", answer))
    )


def _matched(completions: list[Any], references: list[Any], test: Callable[[str, str], bool]) -> list[bool | None]:
    completions = [each[-1:] if isinstance(each, list) else each for each in completions]  # after any tool calls
    pairs = ((normalised(text_of(a)), normalised(text_of(b))) for a, b in zip(completions, references, strict=True))
    return [test(answer, wanted) if wanted else None for answer, wanted in pairs]
