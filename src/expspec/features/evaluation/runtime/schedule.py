"""The callback that evaluates when due, and acts on the scores: it keeps the best checkpoint, and stops early."""

from typing import Any

from transformers import TrainerCallback

from expspec.core.errors import RuleViolation
from expspec.core.hashing import sha256_file
from expspec.features.evaluation.runtime.evaluator import Evaluator, ScorerFailed
from expspec.features.evaluation.scores import Evaluation, write_evaluation
from expspec.features.evaluation.selection import Selection
from expspec.features.evaluation.settings import EVALUATED
from expspec.features.evaluation.summaries import estimate, summarise
from expspec.plan.expectations import FINITE
from expspec.record.events import Evaluated, Step
from expspec.runtime.checkpoints import epoch_steps
from expspec.runtime.compat.trainer import skip_training
from expspec.runtime.compat.types import Arguments, Control, State, Trainer
from expspec.runtime.job import Job
from expspec.runtime.setup.settings import log_to_trackers


class Schedule(TrainerCallback):
    """Evaluates after any checkpoint that is due at that step. A job that is asked to stop evaluates when it resumes.

    Every rank gets the same scores, and so makes the same decisions.
    """

    def __init__(self, job: Job, trainer: Trainer, evaluator: Evaluator) -> None:
        self.job, self.trainer, self.evaluator = job, trainer, evaluator
        earlier = job.record.events(Evaluated) if job.resume_from else []
        self.done = {(event.step, event.dataset) for event in earlier if event.step <= job.resume_from}
        self.selection = Selection.replayed(evaluator.scoring, job.record, until=job.resume_from)
        job.recorder.listeners.append(self._see_step)

    def on_train_begin(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        every = self.evaluator.settings.every
        self.every = epoch_steps(self.trainer) if every == "epoch" else every
        self.job.checkpoints.resume_with_best(self.selection.step_to_keep)
        self._evaluate_if_due(state, control, is_saved=True)
        if self.selection.stop_step is not None:  # the trainer would take a step before it looked at `control`
            skip_training(self.trainer)

    def on_step_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if not control.should_save:
            self._evaluate_if_due(state, control, is_saved=False)

    def on_save(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        self._evaluate_if_due(state, control, is_saved=True)

    def on_epoch_end(self, args: Arguments, state: State, control: Control, **_: Any) -> None:
        if control.should_training_stop:  # a callback after this one may have ended the run
            self._evaluate_if_due(state, control, is_saved=False)

    def _see_step(self, step: Step) -> None:
        self.selection.updated |= step.effective

    def _evaluate_if_due(self, state: State, control: Control, is_saved: bool) -> None:
        step, stopped = state.global_step, self.job.recorder.stopped
        is_last = step == state.max_steps or (control.should_training_stop and not stopped)
        is_due = step == 0 or is_last or (self.every is not None and step % self.every == 0)
        if not is_due or self.job.checkpoints.paused or (stopped and stopped.rule == FINITE.id):
            return
        for dataset in self.evaluator.sets:
            if (step, dataset) not in self.done:
                self.done.add((step, dataset))
                self._evaluate(state, control, dataset)
        if not self.job.recorder.stopped:
            self._act(state, control, is_saved)

    def _evaluate(self, state: State, control: Control, dataset: str | None) -> None:
        step, writer = state.global_step, self.job.writer
        try:
            evaluation = self.evaluator.evaluate(step, dataset)
        except ScorerFailed as error:
            if step == 0:  # failing now loses nothing; later, the weights matter more than one score
                raise RuleViolation(EVALUATED.fail(str(error), fix=error.fix, field="eval.scorer")) from None
            writer.report(EVALUATED.warn(f"At step {step}: {error}", field="eval.scorer"))
            return
        pooled = estimate(evaluation.items)
        figures: dict[str, Any] = vars(pooled) | ({"dataset": dataset} if dataset else {})
        if writer.is_main:
            sha256 = sha256_file(write_evaluation(self.job.run_dir, evaluation))
            writer.write(Evaluated(step=step, sha256=sha256, scorer=evaluation.scorer, **figures))
            self._show(evaluation, state, control)
        if dataset is None:
            self.selection.see(step, pooled.mean)

    def _show(self, evaluation: Evaluation, state: State, control: Control) -> None:
        ((summary,),) = summarise([evaluation])
        rates = {f"pass@{k}": measure.pooled for k, measure in summary.pass_at.items()}
        shown = "".join(f"  {name} {rate.text()}" for name, rate in rates.items())
        self.job.writer.say(
            f"step {state.global_step}/{state.max_steps}  held-out {summary.scorer}{summary.on_dataset} "
            f"{summary.pooled.text()}{shown}"
        )
        values = {summary.scorer: summary.pooled}
        values |= {f"pass_at_{k}": measure.pooled for k, measure in summary.pass_at.items()}
        values |= {f"rewards/{name}": measure.pooled for name, measure in summary.rewards.items()}
        prefix = "eval_held_out/" + (f"{summary.dataset}/" if summary.dataset else "")
        means = {prefix + name: value.mean for name, value in values.items() if value.mean is not None}
        log_to_trackers(self.trainer, control, means)

    def _act(self, state: State, control: Control, is_saved: bool) -> None:
        step, selection, checkpoints = state.global_step, self.selection, self.job.checkpoints
        if selection.stop_step == step < state.max_steps and not control.should_training_stop:
            control.should_training_stop = True
            self.job.writer.say(f"Early stopping at step {step}: {selection.stop_reason}.")
        if selection.step_to_keep != step or checkpoints.best == step:
            return
        if is_saved or control.should_training_stop:  # the export saves the weights of the last step
            checkpoints.keep_as_best(step)
        else:
            checkpoints.save_as_best(step, control)
