"""The published UI-MOPD experiment, and its twin."""

import pytest

from support.cli import expspec
from support.runs import train
from support.twins import child_of, twin_run, validated

UNPINNED = {"model", "data.train"}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("desktop-teacher", set()),
        ("mobile-teacher", set()),
        ("desktop-sft", set()),
        ("student", {"grpo.rewards.0", "grpo.teachers.desktop", "grpo.teachers.mobile"}),
    ],
)
def test_a_published_spec_lacks_only_its_pins(name, more):
    assert validated(f"ui-mopd/{name}.yaml")[1] == {("source-pinned", field) for field in UNPINNED | more}


def test_a_student_of_the_auxiliary_model_is_refused(tmp_path):
    assert validated("mini/ui-mopd-student.yaml")[0].code == 0
    auxiliary = train(child_of("ui-mopd/desktop-sft", tmp_path, {"train": {"steps": 2}}))
    assert expspec("merge", auxiliary.folder, "--out", tmp_path / "merged").code == 0
    student = child_of("ui-mopd-student", tmp_path, {"model": {"path": "merged"}})
    assert expspec("pin", student).code == 0
    result = expspec("validate", student, "--json")
    assert result.code == 1
    assert "the role `auxiliary`, which `policy.roles` forbids" in result.findings("fail", "policy-holds")[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_twin_verifies_and_learns_from_both_teachers(ranks, tmp_path):
    run, report = twin_run("ui-mopd-student", tmp_path, devices_per_node=ranks)
    first, *_, last = run.record.events("evaluation")
    assert first["mean"] < 0.1 < 0.7 < last["mean"]
    assert [teacher["last_kl"] < teacher["first_kl"] / 4 for teacher in report["teachers"].values()] == [True, True]
