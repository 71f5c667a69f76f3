"""Held-out evaluation while training: the base at step 0, every `eval.every` steps, and the last step."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from expspec.core.errors import RuleViolation
from expspec.core.hashing import sha256_file
from expspec.features.evaluation.runtime.evaluator import Evaluator, ScorerFailed
from expspec.features.evaluation.scores import write_evaluation
from expspec.features.evaluation.settings import EVALUATED, Scoring, scored_in_job
from expspec.features.evaluation.summaries import estimate
from expspec.plan.expectations import FINITE
from expspec.record.events import Evaluated
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Declared, Feature, Job


class HeldOut(Feature[Trainer]):
    def applies(self) -> bool:
        return self.spec.eval is not None or bool(self.spec.data.held_out_fields())

    def attach(self, trainer: Trainer) -> None:
        self.scoring = Scoring.of(self.job.plan.contract)
        self.evaluator = None
        if scored_in_job(self.scoring, self.job.record):
            self.evaluator = Evaluator(self.job, trainer)
            trainer.add_callback(_Schedule(self.job, self.evaluator))

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        """The columns, the judge and the hardware label each score, and `verify` checks those labels."""
        if self.spec.eval is None:
            return {}
        settings = self.evaluator.settings if self.evaluator else self.scoring.settings
        observed: dict[str, Any] = {f"eval.{name}": Declared(value) for name, value in settings if name != "scorer"}
        observed["eval"] = self.evaluator is not None or Declared(True)
        if settings.scorer:
            observed["eval.scorer.args"] = Declared(settings.scorer.args)
        if self.evaluator and self.scoring.generates:
            decoding = self.evaluator.generator.config
            observed["eval.temperature"] = decoding.temperature if decoding.do_sample else 0.0
            observed["eval.max_completion_tokens"] = settings.max_completion_tokens and decoding.max_new_tokens
        return observed


class _Schedule(TrainerCallback):
    """Evaluates when due, after any checkpoint of that step. A job that is asked to stop evaluates when it resumes."""

    def __init__(self, job: Job, evaluator: Evaluator) -> None:
        self.job, self.evaluator = job, evaluator
        self.done = {event.step for event in job.record.events(Evaluated) if event.step <= job.resume_from}
        if not job.resume_from:
            self.done.clear()

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self._evaluate_if_due(state)

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if not control.should_save:
            self.on_save(args, state, control)

    def on_save(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        stopped = self.job.recorder.stopped
        pausing = control.should_training_stop and not stopped and state.global_step < state.max_steps
        if not pausing and not (stopped and stopped.rule == FINITE.id):
            self._evaluate_if_due(state)

    def _evaluate_if_due(self, state: State) -> None:
        step, writer = state.global_step, self.job.writer
        if step in self.done or not self.evaluator.scoring.is_due(step, state.max_steps):
            return
        self.done.add(step)
        try:
            evaluation = self.evaluator.evaluate(step)
        except ScorerFailed as error:
            if step == 0:  # failing now loses nothing; later, the weights matter more than one score
                raise RuleViolation(EVALUATED.fail(str(error), fix=error.fix, field="eval.scorer")) from None
            writer.report(EVALUATED.warn(f"At step {step}: {error}", field="eval.scorer"))
            return
        if writer.is_main:
            pooled, path = estimate(evaluation.items), write_evaluation(self.job.run_dir, evaluation)
            writer.write(Evaluated(step=step, sha256=sha256_file(path), scorer=evaluation.scorer, **vars(pooled)))
            writer.say(f"step {step}/{state.max_steps}  held-out {evaluation.scorer} {pooled.text()}")
