"""Moving some pins and not others, and what is said about a changed file."""

import pytest

from expspec import api
from support.cli import expspec
from support.project import REWARDS, prompts

THREE = {"grpo.rewards": [{"function": f"rewards.py:{name}"} for name in ("odd", "short", "sparse")]}


@pytest.fixture
def changed(project):
    """A spec whose rewards and data have both changed since it was pinned."""
    spec = project.spec("grpo", THREE)
    project.write("rewards.py", REWARDS + "# a remark\n")
    project.rows("prompts.jsonl", prompts(20))
    return spec


@pytest.mark.parametrize("command", ["validate", "pin"])
def test_a_changed_file_is_one_error_whose_advice_moves_only_its_pins(changed, command):
    data, code = expspec(command, changed, "--json").findings("fail")
    assert "`expspec pin --only data.train`" in data["fix"] and "--repin" not in data["fix"]
    assert "`expspec pin --only grpo.rewards`" in code["fix"] and "--repin" in code["fix"]
    assert "`grpo.rewards.0`, `grpo.rewards.1` and `grpo.rewards.2`" in code["message"]


@pytest.mark.parametrize(
    ("only", "left"),
    [
        (["grpo.rewards"], ["data.train"]),
        (["data"], ["grpo.rewards.0"]),
        (["data.train.0"], ["grpo.rewards.0"]),
        (["grpo.rewards.0", "data.train"], ["grpo.rewards.1"]),
        (["model"], ["data.train", "grpo.rewards.0"]),
    ],
)
def test_only_the_named_pins_move(changed, only, left):
    assert expspec("pin", changed, *(f"--only={field}" for field in only)).code == 0
    failures = expspec("validate", changed, "--json").findings("fail")
    assert [failure["field"] for failure in failures] == [f"{field}.sha256" for field in left]


def test_old_and_new_values_are_shown(changed):
    old = api.load(changed).spec.data.train[0].sha256
    rows = [line.split() for line in expspec("pin", changed, "--only", "data.train").out.splitlines()]
    new = api.load(changed).spec.data.train[0].sha256
    assert rows[-3:] == [
        ["field", "old", "new"],
        ["data.train.sha256", old[:12], new[:12]],
        ["data.train.rows", "16", "20"],
    ]


def test_a_changed_import_is_shown_by_name(project):
    project.write("rewards.py", "import helper, other\n" + REWARDS)
    project.write("helper.py", "")
    project.write("other.py", "")
    spec = project.spec("grpo", THREE)
    project.write("helper.py", "A = 1\n")
    assert len(expspec("validate", spec, "--json").findings("fail")) == 1
    out = expspec("pin", spec, "--only", "grpo").out
    assert "imports helper.py" in out and "other.py" not in out and expspec("validate", spec).code == 0


@pytest.mark.parametrize("field", ["grpo.reward", "train", "grpo.rewards.7", "data.train.rows"])
def test_a_field_without_pins_is_refused_with_the_choices(changed, field):
    before, result = changed.read_text(), expspec("pin", changed, "--only", field)
    assert (result.code, "`grpo.rewards.2`" in result.err, changed.read_text()) == (2, True, before)


def test_rows_meant_as_a_limit_is_not_overwritten_in_silence(project):
    spec = project.spec("sft", {"data.train.rows": 10}, pin=False)
    for command in ("pin", "validate"):
        (failure,) = expspec(command, spec, "--json").findings("fail", "pin-holds")
        assert (failure["field"], "write `limit: 10`" in failure["fix"]) == ("data.train.rows", True)
    assert api.load(spec).spec.data.train[0].rows == 10
    result = expspec("pin", spec, "--update", "--json")
    assert (result.code, "write `limit: 10`" in result.findings("warn")[0]["fix"]) == (0, True)
    assert api.load(spec).spec.data.train[0].rows == 32


def test_a_right_count_and_data_that_grew_get_no_word_of_a_limit(project):
    spec = project.spec("grpo", {"data.train.rows": 16})
    project.rows("prompts.jsonl", prompts(20))
    assert "limit" not in expspec("validate", spec).out + expspec("pin", spec, "--update").out
