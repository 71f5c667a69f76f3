import runpy

import jsonschema
import pytest
import yaml

from expspec.spec import trl_keys
from expspec.spec.base import marker
from expspec.spec.fields import declared
from support.cli import ROOT, expspec


def is_spec(path):
    """Study and site files lie among the specs."""
    content = yaml.safe_load(path.read_text())
    return isinstance(content, dict) and bool({"method", "extends"} & content.keys())


@pytest.fixture(scope="module")
def validator():
    schema = expspec("schema").json
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def errors(validator, text):
    return [error.message for error in validator.iter_errors(yaml.safe_load(text))]


@pytest.mark.parametrize("path", sorted(filter(is_spec, (ROOT / "specs").rglob("*.yaml"))), ids=lambda path: path.name)
def test_every_shipped_spec_is_accepted(validator, path):
    assert errors(validator, path.read_text()) == []


@pytest.mark.parametrize(
    ("old", "new", "valid"),
    [
        ("2.0e-7", "2e-7", True),
        ("    - function", "      function", True),
        ("name: clean", "name: a\nx-anchors: [1]\ntrl: {adam_epsilon: 1e-8, eval_strategy: 'no'}", True),
        ("name: clean", "name: a\nlora: {targets: all-linear}\nlogging: {report_to: wandb}", True),
        ("name: clean", "name: a\nprompt: system.txt", False),
        ("name: clean", "nmae: clean", False),
        ("  group_size: 8\n", "", False),
        ("group_size: 8", "group_size: 0", False),
        ("2.0e-7", "fast", False),
        ("bf16-mixed", "bf17", False),
        ("name: clean", "name: a\ntrl: {learning_rate: 1}", False),
        ("name: clean", "name: a\ntrl: {adam_beta1: high}", False),
    ],
)
def test_the_schema_agrees_with_the_loader(validator, specs, old, new, valid):
    assert (errors(validator, specs.edited(old, new).read_text()) == []) == valid


def test_a_child_needs_only_what_it_changes(validator):
    assert errors(validator, "extends: a.yaml\ntrain: {steps: 2}\ngrpo: {kl_beta: 0}\ncode: {revision: abc}") == []


def test_every_field_has_a_description(validator):
    sections = [validator.schema, validator.schema["properties"]["trl"], *validator.schema["$defs"].values()]
    fields = [item for section in sections for item in section.get("properties", {}).items()]
    assert len(fields) > 150
    assert [name for name, field in fields if not field.get("description")] == []


def test_the_table_is_that_of_the_installed_trl():
    tool = runpy.run_path(str(ROOT / "tools/trl_table.py"))
    installed, stored = tool["table"](), trl_keys.table()
    assert installed["versions"]["trl"] == stored["versions"]["trl"], "run tools/trl_table.py"
    if installed["versions"] != stored["versions"]:
        pytest.skip("the table was written with another release of transformers")
    assert tool["as_text"](installed) == tool["TABLE"].read_text(), "run tools/trl_table.py"


def test_our_lists_of_trl_keys_name_real_ones():
    known = trl_keys.table()["sft"] | trl_keys.table()["grpo"]
    assert {*trl_keys.EXECUTION_KEYS, *trl_keys.RESERVED, *trl_keys.NESTED_SHADOWS} - known.keys() == set()
    assert trl_keys.REMOVED.keys() & known.keys() == set()
    shadowed = {name for _, info in declared().values() for name in marker(info, "trl") or ()}
    assert {"learning_rate", "num_generations", "max_steps", "bf16", "packing"} <= shadowed & known.keys()
