"""Routing rows to teachers, and the rules that validation, the job and `verify` share."""

from collections.abc import Mapping
from pathlib import Path

from expspec.core.rules import Rule
from expspec.core.text import join_words, pluralize
from expspec.spec.grpo import Grpo
from expspec.spec.model import Spec

ROUTED = Rule(
    "rows-meet-their-teacher",
    reason="A row that is scored by the wrong teacher, or by none, raises no error but trains towards the wrong "
    "target.",
    fix="Give each value of the routing column one teacher, by the teacher's name or its `serves`.",
)
READS_STUDENT = Rule(
    "teacher-reads-student",
    reason="A teacher gets the student's token ids and image tensors. With a different vocabulary or preprocessing, "
    "its log-probabilities are noise that looks like a large KL divergence.",
    fix="Use a teacher of the student's own family, with its tokenizer and image processor.",
)
TEACHES = Rule(
    "teacher-differs",
    reason="A teacher that equals the starting model differs from the student by rounding, which Adam would scale "
    "up into real changes. Later it only pulls the student back, as a KL penalty does.",
    fix="Use a teacher that was trained. To keep the student near its start, use `grpo.kl_beta`.",
)
SAFETENSORS_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def field_of(teacher: str) -> str:
    return f"grpo.teachers.{teacher}"


def routes(grpo: Grpo) -> dict[str | None, str]:
    """The teacher's name for each routing value. Without routing every row has the value None."""
    if grpo.routing is None:
        return {None: next(iter(grpo.teachers))}
    return {value: name for name, teacher in grpo.teachers.items() for value in teacher.serves or (name,)}


def teacher_dtype(spec: Spec) -> str:
    """The dtype in which teachers are loaded: 16 bits, as they are frozen, unless the precision is `fp32`."""
    return {"fp32": "float32", "fp16-mixed": "float16"}.get(spec.train.precision, "bfloat16")


def is_the_student(spec: Spec, student: Path, teacher: Path) -> bool:
    """Whether a teacher has the same weights as the starting model. Never true for a quantised student."""
    from expspec.weights.combination import same_values

    if spec.lora and spec.lora.quantize:
        return False
    return same_values(student, teacher, SAFETENSORS_NAMES[teacher_dtype(spec)])


def vocabulary_fault(student: Mapping[str, int], teacher: Mapping[str, int]) -> str | None:
    """Describe how a teacher's token ids differ from the student's, or None. Extra teacher tokens are allowed."""
    unlike = sorted((token for token in student if teacher.get(token) != student[token]), key=student.__getitem__)
    if not unlike:
        return None
    examples = join_words(map(repr, unlike[:3]), "and")
    return f"lacks {pluralize(len(unlike), 'token')} of the student's, or has another id there, such as {examples}"
