"""The teachers of on-policy distillation, in the `grpo` section."""

import re
from typing import Annotated

from pydantic import AfterValidator

from expspec.spec.base import Many, Positive, Section, setting
from expspec.spec.pins import ModelSource


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[^\W\d][\w-]*", name):
        raise ValueError("must start with a letter and contain only letters, digits, `_` and `-`")
    return name


TeacherName = Annotated[str, AfterValidator(_plain_name)]


class Teacher(ModelSource):
    """A frozen model that scores each token that the student sampled. It must share the student's tokenizer."""

    serves: Many[str] = setting((), doc="The values of the routing column that select this teacher. Default: its name.")
    weight: Positive = setting(
        1.0, doc="This times log p(teacher) − log p(student) is added to each token's advantage."
    )


class Routing(Section):
    """Which teacher scores which row."""

    column: str = setting(doc="The column of the data whose value picks the row's teacher.", min_length=1)
