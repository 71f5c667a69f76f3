import pytest

from expspec import api
from support.cli import expspec

HUB = {"repo": "org/tuned", "revision": "a" * 40}


@pytest.mark.parametrize(
    ("policy", "failed"),
    [
        ({"ancestors": {"forbid": "AUX*"}}, "policy-holds"),
        ({"ancestors": {"forbid": ["aux", "[a]uxiliary"]}}, None),
        ({"ancestors": {"allow": ["auxiliary", "base"]}}, None),
        ({"ancestors": {"allow": "auxiliary"}}, "policy-holds"),
        ({"roles": {"allow": "teacher"}}, "policy-holds"),
        ({"roles": {"allow": "auxiliary"}}, None),
        ({"data": {"forbid": "uni-gui*"}}, "policy-holds"),
        ({"data": {"forbid": "prompts.jsonl"}}, "policy-holds"),
        ({"data": {"allow": "*.jsonl"}}, None),
        ({"data": {"allow": []}}, "policy-holds"),
        ({"licences": {"forbid": "*-NC-*"}}, "policy-holds"),
        ({"licences": {"allow": ["MIT", "CC-*"]}}, None),
        ({"labellers": {"forbid": "gpt*"}}, "policy-decidable"),
    ],
)
def test_each_list_fires_and_passes(family, policy, failed):
    result = family.validate("grpo", {"model.path": "auxiliary/model", "data.train.licence": "MIT", "policy": policy})
    assert result.rules("fail") == ({failed} if failed else set())


def test_an_ancestor_is_known_by_its_hash(family):
    sha256 = api.load(family / "clean.yaml").spec.model.sha256
    result = family.validate("grpo", {"model.path": "auxiliary/model", "policy.ancestors.forbid": sha256})
    assert "descends from base" in result.findings("fail", "policy-holds")[0]["message"]


def test_what_an_earlier_run_left_unsaid_can_be_declared(family):
    changes = {"model.path": "clean/model", "data.train.licence": "MIT", "policy.licences.allow": "MIT"}

    def failures(lineage):
        return family.validate("grpo", changes | {"model.lineage": lineage}).rules("fail")

    assert failures({}) == failures({"data": []}) == {"policy-decidable"}
    assert failures({"data": {"name": "pairs.jsonl", "licence": "MIT"}}) == set()
    assert failures({"data": {"name": "pairs.jsonl", "licence": "GPL-3.0"}}) == {"policy-holds"}


def test_held_out_data_is_no_part_of_the_lineage(project):
    project.rows("dev.jsonl", [{"prompt": "w1 w2 w3", "completion": "w4"}])
    changes = {"data.eval.path": "dev.jsonl", "model.lineage.data": [], "policy.data.forbid": "dev.jsonl"}
    assert project.validate("sft", changes).findings("pass", "policy-holds")


def test_labels_leave_the_digest_alone(project):
    labels = {"role": "student", "data.train.labeller": "me", "model.lineage": {}, "policy.roles.forbid": "teacher"}
    assert project.validate("sft", labels).json["digest"] == project.validate("sft").json["digest"]


@pytest.mark.parametrize(
    ("lineage", "code", "status"),
    [({"ancestors": {"name": "org/sft", "role": "auxiliary"}}, 1, "fail"), ({"ancestors": "org/base"}, 0, "deferred")],
)
def test_a_model_that_cannot_be_read_is_judged_by_its_declaration_and_never_passed(project, lineage, code, status):
    spec = project.spec("sft", {"model": HUB | {"lineage": lineage}, "policy.roles.forbid": "auxiliary"})
    result = expspec("validate", spec, "--offline", "--json")
    assert result.code == code
    assert any(rule.startswith("policy-") for rule in result.rules(status))
    assert "policy-holds" not in result.rules("pass")


def test_a_misspelt_role_is_no_empty_rule(project):
    result = expspec("validate", project.spec("sft", {"policy.roles.forbid": "auxilary"}, pin=False))
    assert result.code == 1 and "auxiliary" in result.text
