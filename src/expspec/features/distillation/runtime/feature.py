"""`grpo.teachers` and `grpo.routing`."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from transformers import AutoTokenizer

from expspec.features.distillation.runtime.trainer import DistillationMixin, LiveTeacher, TeacherStats
from expspec.features.distillation.teachers import (
    READS_STUDENT,
    field_of,
    is_the_student,
    routes,
    teacher_dtype,
    vocabulary_fault,
)
from expspec.record.events import TeacherRows, TeacherScores
from expspec.runtime.compat.helpers import add_fused_head, load_model
from expspec.runtime.compat.trainer import add_metric, tokenizer_of
from expspec.runtime.job import Build, Declared, Feature
from expspec.runtime.setup.model import attention_for


def no_reward(completions: list[Any], **_: Any) -> list[float]:
    """A placeholder, since TRL requires a reward function. It gives every completion the advantage 0."""
    return [0.0] * len(completions)


def _mark_whole(head: Any) -> None:
    """Mark a teacher's head as not sharded. Under ZeRO-3, TRL's fused head checks this flag on every weight."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    for parameter in head.parameters():
        parameter.ds_status = ZeroParamStatus.AVAILABLE


class Teachers(Feature[DistillationMixin]):
    """Loads the teachers, and records how each scored the student's completions."""

    needs = ("distillation",)

    def applies(self) -> bool:
        return self.spec.grpo is not None and bool(self.spec.grpo.teachers)

    def configure(self, build: Build) -> None:
        """Load the teachers before the config is built. After that, ZeRO-3 would shard every model that is loaded."""
        assert self.spec.grpo is not None
        self.grpo, self.trusted = self.spec.grpo, bool(self.spec.trl.get("trust_remote_code"))
        self.teachers = {}
        for name, source in self.grpo.teachers.items():
            folder = self.job.path(field_of(name))
            loading = {"dtype": teacher_dtype(self.spec), "attn_implementation": attention_for(self.spec, folder)}
            model = load_model(str(folder), device_map=None, trust_remote_code=self.trusted, **loading)
            is_student = is_the_student(self.spec, self.job.path("model"), folder)
            self.teachers[name] = LiveTeacher(model.eval().requires_grad_(False), source.weight, is_student)
        if not build.keywords["reward_funcs"]:
            build.keywords["reward_funcs"], build.arguments["reward_weights"] = [no_reward], [1.0]
        build.mixins.append(DistillationMixin)

    def attach(self, trainer: DistillationMixin) -> None:
        vocabulary = tokenizer_of(trainer).get_vocab()
        for name, teacher in self.teachers.items():
            theirs = AutoTokenizer.from_pretrained(teacher.model.name_or_path, trust_remote_code=self.trusted)
            if fault := vocabulary_fault(vocabulary, theirs.get_vocab()):
                self.job.writer.report(READS_STUDENT.fail(f"The teacher `{name}` {fault}.", field=field_of(name)))
            teacher.model.to(trainer.accelerator.device)
            add_fused_head(teacher.model, trainer.temperature)
            if self.spec.target.strategy == "zero3":
                _mark_whole(teacher.model.get_output_embeddings())
        trainer.teachers, trainer.routes = self.teachers, routes(self.grpo)
        trainer.route_by = self.grpo.routing.column if self.grpo.routing else None
        trainer.on_teacher_stats = lambda stats: self._record(trainer, stats)

    def _record(self, trainer: DistillationMixin, stats: list[TeacherStats]) -> None:
        by_teacher = defaultdict(list)
        for row in stats:
            by_teacher[row.value, row.scorer].append(row)
        met = [
            TeacherRows(
                value=value,
                scorer=scorer,
                rows=len(rows),
                tokens=sum(row.tokens for row in rows),
                taught=sum(row.taught for row in rows),
                kl=sum(row.kl for row in rows),
            )
            for (value, scorer), rows in by_teacher.items()
        ]
        self.job.writer.write(TeacherScores(step=trainer.state.global_step + 1, met=met))
        tokens = sum(row.tokens for row in stats)
        add_metric(trainer, "teacher_kl", sum(row.kl for row in stats) / max(1, tokens))
        trainer.no_signal_cause = (
            "no group's rewards differed, and each teacher was the starting model or within rounding of the student"
            if tokens
            else "every completion was masked, as truncated ones are"
        )

    def observe(self, trainer: DistillationMixin) -> Mapping[str, Any]:
        """The record also says which model scored each row, which `verify` compares with the routing."""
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
