"""`data.sampling`: each rollout uses sampled tasks instead of the data loader's rows."""

from collections.abc import Callable, Mapping
from typing import Any

from accelerate.utils import gather_object

from expspec.core.errors import RuleViolation
from expspec.features.task_sampling.sampler import NO_CATEGORY, TaskSampler, category_problems
from expspec.plan.expectations import RESUMABLE
from expspec.record.events import Draws, Tasks
from expspec.runtime.compat.grpo import GrpoMixin
from expspec.runtime.compat.types import Batch
from expspec.runtime.hooks import groups_with_signal
from expspec.runtime.job import Build, Declared, Feature
from expspec.sources.rows import Row, label


class TaskSamplingMixin(GrpoMixin):
    task_sampling: "TaskSampling"

    def make_rollout(self, rows: list[Row]) -> Batch:
        generate = super().make_rollout
        return self.task_sampling.roll_out(self, rows, generate) if self.model.training else generate(rows)


class TaskSampling(Feature[TaskSamplingMixin]):
    """Samples tasks at the start of each rollout, when earlier rewards are known. The data loader runs too far ahead.

    Every rank makes the same draws and takes its own slice. The record holds each draw's outcome, from which a resume
    replays all draws.
    """

    def applies(self) -> bool:
        return self.spec.data.sampling is not None

    def configure(self, build: Build) -> None:
        build.mixins.append(TaskSamplingMixin)

    def attach(self, trainer: TaskSamplingMixin) -> None:
        trainer.task_sampling = self
        settings, dataset = self.spec.data.sampling, trainer.train_dataset
        assert settings is not None
        columns = [[label(value) or "" for value in dataset[name][:]] for name in settings.by]
        self.job.writer.report(*category_problems(settings, set(columns[0]) if columns else ()))
        labels = list(zip(*columns, strict=True)) if columns else [()] * len(dataset)
        self.sampler = TaskSampler(settings, labels, self.spec.seed)
        self.job.writer.write(Tasks(tasks=len(dataset), categories=list(self.sampler.shares)))
        for event in self.job.record.events(Draws):
            if event.step <= self.job.resume_from:
                self._repeat(event)

    def _repeat(self, event: Draws) -> None:
        draws = [self.sampler.draw() for _ in event.tasks]
        if [draw.task for draw in draws] != event.tasks:
            message = f"The sampler no longer draws the tasks that step {event.step} had."
            raise RuleViolation(RESUMABLE.fail(message, fix="Resume with the same tasks, or start a new run."))
        for draw, signal in zip(draws, event.signal, strict=True):
            self.sampler.tell(draw, signal)

    def roll_out(self, trainer: GrpoMixin, rows: list[Row], generate: Callable[[list[Row]], Batch]) -> Batch:
        """Replace the rows with drawn tasks, in place, so that hooks on the trainer see what was trained on."""
        size, rank, by = trainer.num_generations, trainer.accelerator.process_index, self.sampler.settings.by
        draws = [self.sampler.draw() for _ in range(len(rows) * trainer.accelerator.num_processes // size)]
        own = [draws[place // size].task for place in range(rank * len(rows), (rank + 1) * len(rows))]
        rows[:] = [trainer.train_dataset[task] for task in own]
        categories = [label(row[by[0]]) if by else NO_CATEGORY for row in rows]
        given = gather_object(list(zip(own, categories, strict=True)))
        rollout = generate(rows)
        signal = groups_with_signal(trainer, trainer.last_rewards).tolist()
        for draw, outcome in zip(draws, signal, strict=True):
            self.sampler.tell(draw, outcome)
        event = Draws(
            step=trainer.state.global_step + 1,
            tasks=[task for task, _ in given[::size]],
            categories=[str(category) for _, category in given[::size]],
            split=sum(len(set(given[start : start + size])) > 1 for start in range(0, len(given), size)),
            how=[draw.how for draw in draws],
            replay_chance=[draw.replay_chance for draw in draws],
            signal=signal,
        )
        self.job.writer.write(event)
        return rollout

    def observe(self, trainer: TaskSamplingMixin) -> Mapping[str, Any]:
        """The sampler's settings. `verify` tests the recorded draws against them."""
        settings = self.sampler.settings.model_dump(mode="json")
        return {"data.sampling": True} | {f"data.sampling.{name}": Declared(value) for name, value in settings.items()}
