"""GRPO with a teacher's term added to each token's advantage. TRL still computes the loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object

from expspec.core.errors import RuleViolation
from expspec.features.distillation.runtime.logprobs import Rollout, as_sampled, log_probabilities, some_rows, token_gaps
from expspec.features.distillation.teachers import ROUTED
from expspec.runtime.compat.grpo import GrpoMixin
from expspec.runtime.compat.trainer import tokenizer_of
from expspec.runtime.hooks import SIGNAL, groups_with_signal
from expspec.sources.rows import Row, label


@dataclass
class LiveTeacher:
    """A loaded teacher. With `is_student` it has the student's starting weights, and gives no training signal."""

    model: Any
    weight: float
    is_student: bool = False


class TeacherStats(NamedTuple):
    """How a teacher scored one row: the row's routing value, and the folder of the model that scored it.

    `taught` counts the tokens that were signal, and `kl` sums log p(student) − log p(teacher) over all `tokens`.
    """

    value: str | None
    scorer: str
    tokens: int
    taught: int
    kl: float


class DistillationMixin(GrpoMixin):
    """Adds each row's teacher to its advantages. Set the public attributes once the trainer is built."""

    teachers: Mapping[str, LiveTeacher]
    routes: Mapping[str | None, str]
    route_by: str | None
    on_teacher_stats: Callable[[list[TeacherStats]], None]

    def make_rollout(self, inputs: list[Row]) -> dict[str, Any]:
        rollout: dict[str, Any] = super().make_rollout(inputs)
        if not self.model.training:
            return rollout
        values = [label(row.get(self.route_by)) if self.route_by else None for row in inputs]
        if strays := [value for value in values if value not in self.routes]:
            raise RuleViolation(
                ROUTED.fail(f"A row has `{self.route_by}` {strays[0]!r}, which is routed to no teacher.")
            )
        teachers = [self.teachers[self.routes[value]] for value in values]
        mask = rollout["completion_mask"]
        gaps, scorers = self._gaps(rollout, teachers)
        weights = gaps.new_tensor([teacher.weight for teacher in teachers])
        rollout["advantages"] = rollout["advantages"].unsqueeze(1) + weights.unsqueeze(1) * gaps
        taught = gaps.any(dim=1) & ~gaps.new_tensor([teacher.is_student for teacher in teachers]).bool()
        rollout[SIGNAL] = taught | self._rewarded(len(inputs)).to(taught.device)
        tokens = mask.sum(dim=1)
        columns = (tokens.tolist(), (tokens * taught).tolist(), (-gaps.sum(dim=1)).tolist())
        self.on_teacher_stats(
            gather_object([TeacherStats(*row) for row in zip(values, scorers, *columns, strict=True)])
        )
        return rollout

    def compute_logprobs(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self.use_vllm and (suppressed := self.generation_config.suppress_tokens):
            model = as_sampled(model, suppressed)
        return super().compute_logprobs(model, *arguments, **keywords)

    def _rewarded(self, rows: int) -> torch.Tensor:
        """For each of this rank's rows, whether its group's rewards differ."""
        spread = groups_with_signal(self, self.last_rewards)
        first = self.accelerator.process_index * rows
        return spread.repeat_interleave(self.num_generations)[first : first + rows]

    def _gaps(self, rollout: Rollout, teachers: Sequence[LiveTeacher]) -> tuple[torch.Tensor, list[str]]:
        """The per-token gaps, and the model that scored each row.

        Teachers are not sharded, so ranks need not stay in sync.
        """
        self.model.eval()  # dropout would look like a gap
        try:
            student = log_probabilities(self, self.model, rollout)
        finally:
            self.model.train()
        scores, scorers = torch.zeros_like(student), [""] * len(teachers)
        size = self.args.per_device_train_batch_size
        for teacher in self.teachers.values():
            own = [row for row, chosen in enumerate(teachers) if chosen is teacher]
            for rows in (own[start : start + size] for start in range(0, len(own), size)):
                scores[rows] = self._taught_by(teacher.model, some_rows(rollout, rows), student[rows])
                for row in rows:
                    scorers[row] = teacher.model.name_or_path
        dtype = teachers[0].model.dtype
        return token_gaps(scores, student, rollout["completion_mask"], dtype), scorers

    def _taught_by(self, model: Any, batch: dict[str, Any], student: torch.Tensor) -> torch.Tensor:
        """A teacher's log-probabilities.

        Embeddings are padded to different sizes, so an id that it lacks gets no gap.
        """
        unknown = batch["completion_ids"] >= model.get_input_embeddings().num_embeddings
        batch["completion_ids"] = batch["completion_ids"].masked_fill(unknown, tokenizer_of(self).pad_token_id)
        return torch.where(unknown, student, log_probabilities(self, model, batch))

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        if inputs["advantages"].dim() == 2:  # TRL trims only its own columns to the micro-batch's longest
            inputs["advantages"] = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super().compute_loss(model, inputs, *arguments, **keywords)
