"""Early stopping and the choice of the best step, by the main held-out score.

The job decides as the scores come in. A resume and `verify` replay the same decisions from the record.
"""

import math
from dataclasses import dataclass

from expspec.core.rules import Rule
from expspec.features.evaluation.settings import Scoring
from expspec.record.events import Evaluated
from expspec.record.reader import Record

BEST_EXPORTED = Rule(
    "best-checkpoint-exported",
    reason="With `eval.export: best`, the model must have the weights of the step with the best held-out score.",
    fix="Launch the run again.",
)


@dataclass
class Selection:
    """The decisions so far.

    A score counts only once the model has had an effective update. Until then it is the starting model's, which must
    not be exported as a trained one.
    """

    scoring: Scoring
    updated: bool = False
    best_step: int | None = None
    stop_step: int | None = None
    compared: int = 0
    """The number of evaluations that counted."""
    improved_step: int | None = None
    """The last step that improved by more than `min_delta`. `patience` counts the evaluations after it."""
    _best: float = -math.inf
    _to_beat: float = -math.inf
    _waited: int = 0

    @classmethod
    def replayed(cls, scoring: Scoring, record: Record, until: float = math.inf) -> "Selection":
        first_update = next((step.step for step in record.steps if step.effective), math.inf)
        selection = cls(scoring, updated=first_update <= until and math.isfinite(first_update))
        for step, mean in sorted(main_scores(record).items()):
            if first_update <= step <= until:
                selection.see(step, mean)
        return selection

    def see(self, step: int, mean: float | None) -> None:
        """Count an evaluation. Of equal scores, the earliest is the best."""
        if mean is None or not self.updated or self.stop_step is not None:
            return
        score = -mean if self.scoring.lower_is_better else mean
        self.compared += 1
        if score > self._best:
            self._best, self.best_step = score, step
        if (stopping := self.scoring.settings.early_stopping) is None:
            return
        if score > self._to_beat:
            self._to_beat, self._waited, self.improved_step = score + stopping.min_delta, 0, step
        else:
            self._waited += 1
        if self._waited >= stopping.patience:
            self.stop_step = step

    @property
    def step_to_keep(self) -> int | None:
        """The step to export in place of the last one, if the spec asks for the best."""
        return self.best_step if self.scoring.settings.export == "best" else None

    @property
    def stop_reason(self) -> str:
        stopping = self.scoring.settings.early_stopping
        assert stopping is not None
        by = f" by more than {stopping.min_delta:g}" if stopping.min_delta else ""
        return f"held-out `{self.scoring.name}` had not improved{by} since step {self.improved_step:,}"


def main_scores(record: Record) -> dict[int, float | None]:
    """The mean score of the main held-out set, by step."""
    return {event.step: event.mean for event in record.events(Evaluated) if event.dataset is None}
