"""`grpo.teachers` and `grpo.routing`."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from expspec.features.distillation.runtime.trainer import Lesson, LiveTeacher, with_teachers
from expspec.features.distillation.teachers import (
    READS_STUDENT,
    field_of,
    is_the_student,
    routes,
    teacher_dtype,
    vocabulary_fault,
)
from expspec.record.events import TeacherRows, TeacherScores
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.model import attention_for, tokenizer_of


def no_reward(completions: list[Any], **_: Any) -> list[float]:
    """TRL wants a reward function. This one gives every completion the advantage 0."""
    return [0.0] * len(completions)


def _mark_whole(head: Any) -> None:
    """Under ZeRO-3, TRL's fused head asks every weight whether it must be gathered, a teacher's too."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    for parameter in head.parameters():
        parameter.ds_status = ZeroParamStatus.AVAILABLE


class Teachers(Feature):
    """After the rewards, and before whatever chooses the rows of a rollout."""

    order = 40

    def applies(self) -> bool:
        return self.spec.grpo is not None and bool(self.spec.grpo.teachers)

    def configure(self, build: Build) -> None:
        """Teachers are loaded before the config exists, since ZeRO-3 would then shard every model that is loaded."""
        assert self.spec.grpo is not None
        self.grpo, self.trusted = self.spec.grpo, bool(self.spec.trl.get("trust_remote_code"))
        self.teachers = {}
        for name, source in self.grpo.teachers.items():
            folder = self.job.path(field_of(name))
            loading = {"dtype": teacher_dtype(self.spec), "attn_implementation": attention_for(self.spec, folder)}
            model = create_model_from_path(str(folder), device_map=None, trust_remote_code=self.trusted, **loading)
            is_student = is_the_student(self.spec, self.job.path("model"), folder)
            self.teachers[name] = LiveTeacher(model.eval().requires_grad_(False), source.weight, is_student)
        if not build.keywords["reward_funcs"]:
            build.keywords["reward_funcs"], build.arguments["reward_weights"] = [no_reward], [1.0]
        build.trainer_class = with_teachers(build.trainer_class)

    def attach(self, trainer: Any) -> None:
        vocabulary = tokenizer_of(trainer).get_vocab()
        for name, teacher in self.teachers.items():
            theirs = AutoTokenizer.from_pretrained(teacher.model.name_or_path, trust_remote_code=self.trusted)
            if fault := vocabulary_fault(vocabulary, theirs.get_vocab()):
                self.job.journal.report(READS_STUDENT.fail(f"The teacher `{name}` {fault}.", field=field_of(name)))
            teacher.model.to(trainer.accelerator.device)
            add_fused_lm_head(teacher.model, temperature=trainer.temperature)
            if self.spec.target.strategy == "zero3":
                _mark_whole(teacher.model.get_output_embeddings())
        trainer.teachers, trainer.routes = self.teachers, routes(self.grpo)
        trainer.route_by = self.grpo.routing.column if self.grpo.routing else None
        trainer.on_lessons = lambda lessons: self._record(trainer, lessons)

    def _record(self, trainer: Any, lessons: list[Lesson]) -> None:
        meetings = defaultdict(list)
        for lesson in lessons:
            meetings[lesson.value, lesson.scorer].append(lesson)
        met = [
            TeacherRows(
                value=value,
                scorer=scorer,
                rows=len(rows),
                tokens=sum(row.tokens for row in rows),
                taught=sum(row.taught for row in rows),
                kl=sum(row.kl for row in rows),
            )
            for (value, scorer), rows in meetings.items()
        ]
        self.job.journal.write(TeacherScores(step=trainer.state.global_step + 1, met=met))
        tokens = sum(lesson.tokens for lesson in lessons)
        trainer._metrics["train"]["expspec/teacher_kl"].append(sum(lesson.kl for lesson in lessons) / max(1, tokens))
        trainer.expspec_cause = (
            "no group's rewards differed, and each teacher was the starting model or within rounding of the student"
            if tokens
            else "every completion was masked, as truncated ones are"
        )

    def observe(self, trainer: Any) -> Mapping[str, Any]:
        """The record also says which model scored each row, and `verify` holds that to the routes."""
        observed: dict[str, Any] = {}
        if trainer.route_by is not None:
            observed |= {"grpo.routing": True, "grpo.routing.column": Declared(trainer.route_by)}
        for name, teacher in trainer.teachers.items():
            field = field_of(name)
            observed[f"{field}.serves"] = Declared(self.grpo.teachers[name].serves)
            observed[f"{field}.weight"] = Declared(teacher.weight)
            if os.path.realpath(teacher.model.name_or_path) != os.path.realpath(self.job.path(field)):
                observed[field] = {"loaded from": teacher.model.name_or_path}
        return observed
