"""DAPO's additions to the `grpo` section, and the teachers of on-policy distillation."""

import re
from typing import Annotated

from pydantic import AfterValidator

from expspec.spec.base import Count, Many, Positive, Section, setting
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


class Overlong(Section):
    """DAPO's soft overlong penalty, added as another reward."""

    buffer_tokens: Count = setting(
        doc="The penalty falls from 0 to −1 over this many tokens, ending at `max_completion_tokens`."
    )
    weight: Positive = setting(1.0, doc="The penalty's weight in the sum of rewards.")


class DynamicSampling(Section):
    """DAPO's dynamic sampling: a group whose rewards are all equal is replaced by a group for another prompt."""

    max_retries: Count = setting(
        3,
        doc="The maximum number of extra rollouts sampled to fill a batch. After that, the remaining groups are kept.",
    )
