import json
import shutil

import pytest

from expspec.record.lineage import VERDICT, Model, Parent, read_lineage, write_lineage
from expspec.record.names import LINEAGE
from support.cli import expspec
from support.runs import train

NO_AUXILIARY = {"role": "student", "policy.roles.forbid": "auxiliary"}


def validate(family, model, changes=None):
    return family.validate("grpo", {"model.path": str(model), **(changes or {})})


def messages(result, rule):
    return " ".join(finding["message"] for finding in result.findings("fail", rule))


@pytest.fixture
def copy(family, tmp_path):
    return shutil.copytree(family / "auxiliary/model", tmp_path / "innocent")


@pytest.fixture(scope="module")
def merged(family):
    result = expspec("merge", family / "child", "--out", family / "merged", "--json")
    assert result.code == 0 and not result.findings("warn", "ancestors-verified"), result.text
    return family / "merged"


def test_a_run_and_its_model_hold_one_lineage(family):
    run = read_lineage(family / "child")
    assert run.to_json() == read_lineage(family / "child/model").to_json()
    assert (run.name, run.method, run.verdict) == ("child", "lora sft", "pass")
    parent, base = run.ancestors
    assert (parent.name, parent.role, parent.verdict, base.name) == ("auxiliary", "auxiliary", "pass", "base")
    assert [(data.name, data.origin, data.labeller) for data in parent.data] == [
        ("pairs.jsonl", "Uni-GUI desktop", "gemini")
    ]
    assert str(family.folder) not in (family / "child/model" / LINEAGE).read_text()
    assert read_lineage(family / "base") is None


def test_verify_reports_the_lineage(family):
    result = expspec("verify", family / "child.yaml", family / "child", "--json")
    assert [model["name"] for model in result.json["lineage"]["models"]] == ["child", "auxiliary", "base"]


def test_a_student_of_the_auxiliary_model_is_refused(family):
    result = validate(family, "auxiliary/model", NO_AUXILIARY)
    assert (result.code, result.rules("fail")) == (1, {"policy-holds"})
    assert "is auxiliary, a model with the role `auxiliary`" in messages(result, "policy-holds")
    assert result.findings("fail")[0]["line"]


def test_nor_does_a_copy_hide_it(family, copy):
    assert validate(family, copy, NO_AUXILIARY).rules("fail") == {"policy-holds"}
    assert validate(family, copy).code == 0


def test_nor_a_further_run_and_a_merge(family, merged):
    result = validate(family, merged, NO_AUXILIARY)
    assert "merged, descends, through child, from auxiliary" in messages(result, "policy-holds")
    assert validate(family, merged).code == 0


def test_nor_a_teacher(family, merged):
    teacher = {"grpo.teachers.only.path": "merged", "model.lineage": {}}
    (finding,) = validate(family, "base", NO_AUXILIARY | teacher).findings("fail")
    assert (finding["rule"], finding["field"]) == ("policy-holds", "grpo.teachers.only")


def test_nor_a_declaration(family):
    result = validate(family, "auxiliary/model", NO_AUXILIARY | {"model.lineage": {"role": "teacher"}})
    assert result.rules("fail") == {"policy-holds", "lineage-intact"}


def test_nor_deleting_the_lineage(family, copy):
    (copy / LINEAGE).unlink()
    assert validate(family, copy, NO_AUXILIARY).rules("fail") == {"policy-decidable"}


def test_a_gap_in_an_earlier_run_can_be_declared_later(family):
    assert "what base descends from" in messages(validate(family, "clean/model", NO_AUXILIARY), "policy-decidable")
    result = validate(family, "clean/model", NO_AUXILIARY | {"model.lineage": {}})
    assert result.code == 0
    assert "as declared" in result.findings("pass", "policy-holds")[0]["message"]


def test_a_copy_without_its_verdict_is_refused(family, copy):
    (copy / VERDICT).unlink()
    assert "has no verdict" in messages(validate(family, copy), "ancestors-verified")


def test_another_runs_verdict_does_not_count(family, copy):
    shutil.copy(family / "clean/model" / VERDICT, copy)
    assert validate(family, copy).rules("fail") == {"ancestors-verified"}


def test_a_lineage_is_about_its_own_weights(family, copy):
    shutil.copy(family / "clean/model/model.safetensors", copy)
    assert validate(family, copy).rules("fail") == {"lineage-intact"}


@pytest.mark.parametrize(
    "content",
    [
        "{",
        "[]",
        '{"format": 2}',
        '{"models": []}',
        '{"models": [{"id": "a", "kind": "run", "name": 3}]}',
        '{"models": [{"id": "a", "kind": "run", "name": "a", "parents": [{"relation": "base", "id": "a"}]}]}',
    ],
)
def test_a_damaged_lineage_is_an_error(family, copy, content):
    (copy / LINEAGE).write_text(content)
    assert "cannot be read" in messages(validate(family, copy), "lineage-intact")


def test_a_failed_run_and_its_checkpoints_are_refused(project):
    spec = project.spec("sft", {"train.steps": 2, "train.save_every": 2, "expect.min_updates": 2}, name="first.yaml")
    run = train(spec, project / "first")
    assert "has no verdict" in messages(validate(project, "first/model"), "ancestors-verified")
    run.verified()
    assert validate(project, "first/checkpoint-2").code == 0
    assert validate(project, "first/checkpoint-2", {"policy.ancestors.forbid": "tiny-sft"}).findings(
        rule="policy-holds"
    )

    assert run.verify(project.spec("sft", {"seed": 5}, name="other.yaml")).code == 1
    assert validate(project, "first/model").code == 0

    (project / "first/model/config.json").write_text((project / "base/config.json").read_text() + " ")
    assert run.verify().code == 1
    for folder in ("first/model", "first/checkpoint-2"):
        assert "failed `verify`" in messages(validate(project, folder), "ancestors-verified")


def test_verify_applies_a_policy_to_the_record(family):
    def verify(name, policy):
        spec = family.write("later.yaml", f"extends: {name}.yaml\npolicy: {json.dumps(policy)}\n")
        return expspec("verify", spec, family / name, "--json")

    assert verify("child", {"roles": {"forbid": "auxiliary"}}).rules("fail") == {"policy-holds"}
    assert verify("child", {"roles": {"forbid": "teacher"}}).code == 0
    assert verify("clean", {"roles": {"forbid": "auxiliary"}}).code == 3
    assert read_lineage(family / "child").verdict == "pass"


def test_shared_ancestors_are_stored_once(tmp_path):
    model = Model("root", "outside")
    for generation in range(40):
        teacher = Model(f"teacher-{generation}", "merge", parents=(Parent("base", model),))
        model = Model(f"run-{generation}", "merge", parents=(Parent("base", model), Parent("teacher", teacher)))
    write_lineage(tmp_path, model, {})
    assert len(read_lineage(tmp_path).ancestors) == 80
