"""Keeping the best and worst completions of some rollouts, for the report."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from expspec.core.secrets import environment_secrets
from expspec.plan.methods import method_of
from expspec.record.samples import (
    MAX_COMPLETION_CHARACTERS,
    MAX_PROMPT_CHARACTERS,
    ROLLOUTS,
    Completion,
    RolloutSample,
    SampleFile,
    choose_ends,
    stored_text,
)
from expspec.runtime.compat.completions import Scored, is_truncated, on_scored
from expspec.runtime.compat.grpo import on_rollout
from expspec.runtime.compat.types import Arguments, Batch, Control, GrpoTrainer, State
from expspec.runtime.hooks import weighted
from expspec.runtime.job import Declared, Feature
from expspec.runtime.writer import RankWriter


class RolloutSamples(Feature[GrpoTrainer]):
    def applies(self) -> bool:
        return self.spec.grpo is not None

    def attach(self, trainer: GrpoTrainer) -> None:
        every = method_of(self.spec).steps_per_rollout(self.job.plan.batch)
        file = SampleFile(self.job.run_dir, self.spec.logging.keep_rollouts, every)
        trainer.add_callback(SampleKeeper(trainer, file, self.job.writer))

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        return {"logging.keep_rollouts": Declared(self.spec.logging.keep_rollouts)}


class SampleKeeper(TrainerCallback):
    """Writes the rollouts that are due, and the last one. Of any other, it only holds a reference until the next.

    Every rank has all rewards, and so chooses the same completions. The rank that has one sends its text.
    """

    def __init__(self, trainer: GrpoTrainer, file: SampleFile, writer: RankWriter) -> None:
        self.trainer, self.file, self.writer = trainer, file, writer
        self._scored: Scored | None = None
        self._unwritten: tuple[int, Scored] | None = None
        self._has_warned = False
        if file.limit:
            on_scored(trainer, self._on_scored)
            on_rollout(trainer, self._on_rollout)

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if self.writer.is_main:
            with self._without_ending_the_job():
                self.file.resume(state.global_step)

    def on_train_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self._write()

    def _on_scored(self, scored: Scored) -> None:
        self._scored = scored

    def _on_rollout(self, rollout: Batch) -> None:
        scored, self._scored = self._scored, None
        if scored is None or not self.trainer.model.training:
            return
        step = self.trainer.state.global_step + 1
        self._unwritten = (step, with_episode_prompts(scored, rollout))
        if self.file.is_due(step):
            self._write()

    def _write(self) -> None:
        if self._unwritten is None:
            return
        (step, scored), self._unwritten = self._unwritten, None
        completions = ranked_ends(self.trainer, scored)
        if self.writer.is_main:
            with self._without_ending_the_job():
                self.file.add(RolloutSample(step=step, size=len(scored.rewards), completions=completions))

    @contextlib.contextmanager
    def _without_ending_the_job(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self.writer.say(f"warning  Cannot write {ROLLOUTS}: {error.strerror}. Training goes on without it.")
            self._has_warned = True


def with_episode_prompts(scored: Scored, rollout: Batch) -> Scored:
    """With an environment, the prompt of a row lacks the goal and the first observation."""
    if not (episodes := rollout.get("episodes")):
        return scored
    pairs = zip(episodes, scored.prompts, strict=True)
    return scored._replace(prompts=[e.turns[0].conversation if e.turns else own for e, own in pairs])


def ranked_ends(trainer: GrpoTrainer, scored: Scored) -> list[Completion]:
    """The best and the worst completions of a rollout, best first. Every rank must call it."""
    by_place = dict(gather_object(list(_own_completions(trainer, scored))))
    return [by_place[place] for place in sorted(by_place)]


def _own_completions(trainer: GrpoTrainer, scored: Scored) -> Iterator[tuple[int, Completion]]:
    """The chosen completions that this rank generated, each with its place among the chosen."""
    hidden = environment_secrets()
    totals = weighted(scored.rewards, trainer.reward_weights).tolist()
    chosen = choose_ends(totals, [index // trainer.num_generations for index in range(len(totals))])
    first = trainer.accelerator.process_index * len(scored.ids)
    for place, (index, end) in enumerate(chosen.items()):
        if not 0 <= (own := index - first) < len(scored.ids):
            continue
        scores = zip(trainer.reward_func_names, scored.rewards[index].tolist(), strict=True)
        completion = Completion(
            end=end,
            prompt=stored_text(scored.prompts[own], MAX_PROMPT_CHARACTERS, hidden),
            completion=stored_text(scored.completions[own], MAX_COMPLETION_CHARACTERS, hidden),
            reward=stored_score(totals[index]),
            rewards={name: stored_score(score) for name, score in scores},
            tokens=len(scored.ids[own]),
            truncated=is_truncated(trainer, scored.ids[own]),
        )
        yield place, completion


def stored_score(value: float) -> float | None:
    """A reward without the digits that fp32 adds to it. TRL stores None as NaN."""
    return None if math.isnan(value) else float(f"{value:.7g}")
