"""Each `method:` value has a complete `Method`, and nothing falls back on another method's."""

import inspect
from typing import get_args

import pytest

from expspec.plan.methods import METHODS, Method
from expspec.spec.model import METHOD_SECTIONS, Spec


def test_every_method_of_the_format_has_a_class_and_a_section():
    names = set(get_args(Spec.model_fields["method"].annotation))
    assert names == set(METHODS) == set(METHOD_SECTIONS)
    assert names <= set(Spec.model_fields)
    assert not any(map(inspect.isabstract, METHODS.values()))


@pytest.mark.parametrize("missing", sorted(Method.__abstractmethods__))
def test_an_incomplete_method_cannot_be_instantiated(missing):
    incomplete = type("Incomplete", (Method,), dict.fromkeys(Method.__abstractmethods__ - {missing}))
    with pytest.raises(TypeError, match=missing):
        incomplete(Spec.model_construct())
