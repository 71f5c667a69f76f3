"""The YAML builder against PyYAML's own, on mutated input, and at its limits."""

import contextlib
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from expspec.core.errors import SpecError
from expspec.spec import tree
from expspec.spec.loader import load

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
KEYS = TEXT.filter(lambda key: key.strip("\xa0") == key and key != "<<")
VALUES = st.recursive(
    st.none() | TEXT | st.sampled_from(["no", "2e-7", "12:00:00", "010", "null", "~"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)
PIECES = [*b"[]{},:-?&*!|>'\"#%@\t\r\n \x00\xff"]
WORDS = [b"<<: ", b"&a ", b"*a", b"---\n", b"null", b"!!binary ", b"1e999", b"- ", b"extends: ", b"trl: ", b'"\\ud800"']
EDITS = st.tuples(
    st.integers(0, 600), st.integers(0, 12), st.sampled_from([b"", *(bytes([p]) for p in PIECES), *WORDS])
)
REUSED = {"suppress_health_check": [HealthCheck.function_scoped_fixture]}


@given(VALUES, st.sampled_from([True, False, None]), st.booleans())
def test_whatever_pyyaml_writes_is_read_back(value, flow, twice):
    value = [value, value] if twice else value
    assert tree.parse_tree(yaml.safe_dump(value, default_flow_style=flow), Path("a.yaml")).plain() == value


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from("xyz")), min_size=2, max_size=4))
def test_merge_keys_agree_with_pyyaml(mappings):
    *sources, own = mappings
    text = "".join(f"s{index}: &s{index} {source}\n" for index, source in enumerate(sources))
    text += f"m: {{<<: [{', '.join(f'*s{index}' for index in range(len(sources)))}], {str(own)[1:]}\n"
    assert tree.parse_tree(text, Path("a.yaml")).plain() == yaml.safe_load(text)


@settings(max_examples=400, **REUSED)
@given(edits=st.lists(EDITS, min_size=1, max_size=4))
def test_a_mangled_spec_loads_or_is_refused_with_a_place(specs, edits):
    content = specs.clean.encode()
    for start, length, new in edits:
        content = content[:start] + new + content[start + length :]
    try:
        assert len(load(specs.write(content)).digest) == 64
    except SpecError as error:
        assert all(fault.file and fault.message and fault.fix for fault in error.findings)


@settings(max_examples=300, **REUSED)
@given(data=st.data(), value=VALUES)
def test_any_value_in_any_field_is_judged_without_a_crash(specs, data, value):
    from expspec.spec.fields import declared

    *parents, key = data.draw(st.sampled_from(sorted(declared()))).split(".")
    node = content = yaml.safe_load(specs.clean)
    for parent in parents:
        node = node.setdefault(parent, {})
        node = node[0] if isinstance(node, list) else node
    node[key] = value
    with contextlib.suppress(SpecError):
        assert len(load(specs.write(yaml.safe_dump(content))).digest) == 64


def doubling(levels, first):
    return f"x-0: &a0 {first}\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("#" * tree.MAX_BYTES, "larger than 1 MiB"),
        ("x-a: " + "[" * 100_000, "nested more than 40 deep"),
        ("x-0: &a0 a\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50)), "nested more than 40 deep"),
        (doubling(30, "a"), "exceeds 30,000 values"),
        (doubling(8, "a" * 100_000), "8 MiB"),
    ],
    ids=["size", "depth", "depth through aliases", "values", "text"],
)
def test_past_a_limit(specs, text, said):
    (fault,) = specs.faults(specs.edited("", text))
    assert (fault.rule, said in fault.message) == ("spec-within-limits", True)


def test_just_inside_the_limits(specs):
    text = doubling(11, "a") + "x-deep: " + "[" * 39 + "]" * 39 + "\n" + "#" * 1_000_000
    assert load(specs.edited("", text)).digest == load(specs.edited()).digest


def chain(specs, files, text=""):
    specs.edited(name="0.yaml")
    return [specs.write(f"extends: {n - 1}.yaml\n{text}", f"{n}.yaml") for n in range(1, files)][-1]


def test_the_length_of_a_chain_and_its_values_together(specs):
    assert load(chain(specs, 16)).spec.name == "clean"
    assert "more than 16 files" in specs.faults(chain(specs, 17))[0].message
    assert "30,000 values" in specs.faults(chain(specs, 6, doubling(11, "a")))[0].message


def test_a_flood_of_errors_is_cut_short(specs):
    assert len(specs.faults(specs.edited("", "".join(f"k{n}: 1\n" for n in range(2000))))) == tree.MAX_FAULTS
