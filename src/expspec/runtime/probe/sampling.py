"""Making the rollouts that a run would start with, from weights that never change."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.text import pluralize
from expspec.plan.methods import method_of
from expspec.record.names import PROBED
from expspec.record.probe import ProbeEnd, ProbeRollout
from expspec.runtime.checkpoints import StopRequest
from expspec.runtime.compat.completions import Scored, on_scored
from expspec.runtime.compat.grpo import on_rewards
from expspec.runtime.compat.probe import make_rollout
from expspec.runtime.compat.types import Control, GrpoArguments, GrpoTrainer, State
from expspec.runtime.job import Job
from expspec.runtime.probe.groups import cannot_follow, describe_groups
from expspec.runtime.probe.timing import RewardTimer
from expspec.runtime.probe.trials import Trials
from expspec.runtime.setup.samples import ranked_ends, with_episode_prompts
from expspec.sources.rows import Row


class SamplingDone(Exception):
    """Leaves `trainer.train()` before its first step, without the callbacks that end a training."""


class Sampling(TrainerCallback):
    """Samples as training begins, when the engine has prepared the model and the data loader has the run's order."""

    def __init__(self, job: Job, trainer: GrpoTrainer, request: StopRequest) -> None:
        self.job, self.trainer, self.request = job, trainer, request
        self._scored: Scored | None = None
        self._rows: list[Row] = []
        on_scored(trainer, self._on_scored)
        on_rewards(trainer, self._on_rewards)

    def _on_scored(self, scored: Scored) -> None:
        self._scored = scored

    def _on_rewards(self, rewards: Any, rows: list[Row] | None = None) -> None:
        """Dynamic sampling scores other rows than the loader's. A trainer class may pass them by name."""
        self._rows = rows or []

    def on_train_begin(self, args: GrpoArguments, state: State, control: Control, **_: Any) -> None:
        job, trainer = self.job, self.trainer
        steps = method_of(job.spec).steps_per_rollout(job.plan.batch)
        wanted = math.ceil(job.plan.options["groups"] * trainer.num_generations / args.generation_batch_size)
        self.timer, self.trials = RewardTimer(trainer), Trials(trainer)
        groups = with_signal = 0
        for number, rows in enumerate(itertools.islice(self._batches(), wanted)):
            if self.request.made():
                job.writer.say(f"Stopped after {pluralize(number, 'rollout')}, as asked.")
                raise SamplingDone
            # Rewards, episode seeds and retries depend on the step. A probe may sample more than a short run would.
            state.global_step = number * steps % state.max_steps
            event = self._rollout(rows)
            job.writer.write(event)
            groups += len(event.groups)
            with_signal += sum(group.signal for group in event.groups)
            job.writer.say(f"rollout {number + 1}/{wanted}  {with_signal:,} of {groups:,} groups with signal")
        trials, errors = self.trials.run()
        normalizes_each = trainer.multi_objective_aggregation == "normalize_then_sum"
        job.writer.write(ProbeEnd(trials=trials, errors=errors, normalizes_each=normalizes_each))
        if job.writer.is_main:
            (job.run_dir / PROBED).mkdir(exist_ok=True)
        raise SamplingDone

    def _batches(self) -> Iterator[list[Row]]:
        """This rank's rows of each rollout, epoch after epoch. The loader repeats them for each micro-batch."""
        trainer = self.trainer
        repeats = trainer.args.steps_per_generation * trainer.num_iterations
        while len(loader := trainer.callback_handler.train_dataloader):
            yield from itertools.islice(loader, 0, None, repeats)

    def _rollout(self, rows: list[Row]) -> ProbeRollout:
        trainer, start = self.trainer, time.perf_counter()
        rollout = make_rollout(trainer, rows)
        seconds = time.perf_counter() - start
        scored, self._scored = self._scored, None
        if scored is None:
            raise cannot_follow("are not scored by TRL's own method")
        groups, cause = describe_groups(trainer, self.job.recorder, rollout, scored)
        if self.job.spec.grpo and self.job.spec.grpo.rewards and not self.job.spec.grpo.environment:
            self.trials.keep(self._rows or rows, scored)
        times = gather_object([self.timer.take()])
        return ProbeRollout(
            weights=dict(zip(_distinct(trainer.reward_func_names), _weights(trainer), strict=True)),
            groups=groups,
            cause=cause,
            seconds=seconds,
            reward_seconds={name: max(own.get(name, 0.0) for own in times) for name in times[0]},
            completions=ranked_ends(trainer, with_episode_prompts(scored, rollout)),
        )


def _distinct(names: list[str]) -> list[str]:
    """The names, with a number after any that a trainer class or an environment uses again."""
    return [f"{name}_{index}" if name in names[:index] else name for index, name in enumerate(names)]


def _weights(trainer: GrpoTrainer) -> list[float]:
    return [float(f"{weight:.7g}") for weight in trainer.reward_weights.tolist()]
