"""Held-out evaluation while training: the base at step 0, every `eval.every` steps, and the last step."""

from collections.abc import Mapping
from typing import Any

from expspec.features.evaluation.runtime.evaluator import Evaluator
from expspec.features.evaluation.runtime.schedule import Schedule
from expspec.features.evaluation.settings import Scoring, scored_in_job
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Declared, Feature


class HeldOut(Feature[Trainer]):
    def applies(self) -> bool:
        return self.spec.eval is not None or bool(self.spec.data.held_out_fields())

    def attach(self, trainer: Trainer) -> None:
        self.scoring = Scoring.of(self.job.plan.contract)
        self.evaluator = None
        if scored_in_job(self.scoring, self.job.record):
            self.evaluator = Evaluator(self.job, trainer)
            trainer.add_callback(Schedule(self.job, trainer, self.evaluator))

    def observe(self, trainer: Trainer) -> Mapping[str, Any]:
        """The columns, the judge and the hardware label each score, and `verify` checks those labels.

        It also replays early stopping and the choice of the best step from the recorded scores.
        """
        if self.spec.eval is None:
            return {}
        settings = self.evaluator.settings if self.evaluator else self.scoring.settings
        values = settings.model_dump(mode="json", exclude={"scorer", "early_stopping"})
        if settings.early_stopping:
            values |= {"early_stopping": True, **{f"early_stopping.{n}": v for n, v in settings.early_stopping}}
        observed: dict[str, Any] = {f"eval.{name}": Declared(value) for name, value in values.items()}
        observed["eval"] = self.evaluator is not None or Declared(True)
        if settings.scorer:
            observed["eval.scorer.args"] = Declared(settings.scorer.args)
        if self.evaluator and self.scoring.generates:
            decoding = self.evaluator.generator.config
            observed["eval.temperature"] = decoding.temperature if decoding.do_sample else 0.0
            observed["eval.max_completion_tokens"] = settings.max_completion_tokens and decoding.max_new_tokens
        return observed
