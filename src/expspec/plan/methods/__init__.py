"""The training methods. Code that depends on the method asks `method_of(spec)`."""

from expspec.plan.methods.base import Method
from expspec.plan.methods.grpo import GrpoMethod
from expspec.plan.methods.sft import SftMethod
from expspec.spec.model import Spec

__all__ = ["METHODS", "Method", "method_of"]

METHODS: dict[str, type[Method]] = {"grpo": GrpoMethod, "sft": SftMethod}
"""One class for each value of a spec's `method`."""


def method_of(spec: Spec) -> Method:
    return METHODS[spec.method](spec)
