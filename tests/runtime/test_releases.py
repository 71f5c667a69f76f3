"""The range of TRL releases: each trains the same experiment, and what one lacks is refused by name."""

import pytest

from expspec import api
from expspec.plan.stack import NEWEST, TRL_KEYS_SINCE, TRL_REWARDS_SINCE
from expspec.spec.trl_keys import minor_release
from support.cli import expspec
from support.releases import run_all, run_all_on
from support.runs import train

IN_CI = ("1.0.0", "1.10.0")
BETWEEN = "1.1.0 1.2.0 1.3.0 1.4.0 1.5.1 1.6.0 1.7.1 1.8.0 1.9.2 1.11.0 1.12.0 1.13.0 1.14.2 1.15.0 1.16.0 1.17.1"


@pytest.fixture(scope="module")
def newest(tiny_model, tmp_path_factory):
    return run_all(tiny_model, tmp_path_factory.mktemp("newest"))


def assert_works(results, version):
    assert results["version"] == version
    for name in ("sft", "grpo", "sft resumed", "grpo resumed"):
        assert results[name]["problems"] == [], results[name]["log"]
        assert (results[name]["updates"]["effective"], len(results[name]["scores"])) == (4, 2)
    assert results["sft resumes exactly"] and results["grpo resumes exactly"]
    assert len(results["grpo"]["samples"]) == 4 and results["grpo"]["samples"] == results["grpo resumed"]["samples"]
    dead = results["dead"]
    assert (dead["problems"][0], dead["updates"]["steps"], dead["updates"]["effective"]) == ("updates-effective", 2, 0)
    assert results["callback"] == [0, 2]


def test_the_newest_release_trains_resumes_evaluates_and_stops_a_dead_run(newest):
    assert_works(newest, NEWEST["trl"])


@pytest.mark.parametrize("release", [*IN_CI, *(pytest.param(v, marks=pytest.mark.slow) for v in BETWEEN.split())])
def test_an_older_release_trains_the_same_experiment(release, newest, tiny_model, tmp_path):
    results = run_all_on(release, tiny_model, tmp_path)
    assert_works(results, release)
    for method in ("sft", "grpo"):
        for figure in ("grad_norms", "scores"):
            assert results[method][figure] == pytest.approx(newest[method][figure], rel=1e-4), (method, figure)
    for table, names in ((TRL_KEYS_SINCE, "keys"), (TRL_REWARDS_SINCE, "rewards")):
        lacking = {
            name for name in set(newest[names]) - set(results[names]) if name.startswith("get_") or names == "keys"
        }
        assert lacking == {name for name, first in table.items() if minor_release(release) < first}


@pytest.mark.parametrize(
    ("changes", "field", "first"),
    [
        ({"trl.entropy_coef": 0.1}, "trl.entropy_coef", "1.8.0"),
        (
            {
                "grpo.rewards": [
                    {"builtin": "get_repetition_penalty_reward", "args": {"ngram_size": 2, "max_penalty": -1}}
                ]
            },
            "grpo.rewards.0",
            "1.7.1",
        ),
        ({"lora": {"rank": 4, "quantize": "nf4"}}, "lora.quantize", "1.8.0"),
        ({"grpo.dynamic_sampling": {"max_retries": 1}}, "grpo.dynamic_sampling", "1.20.0"),
        ({"grpo.teachers": {"one": {"path": "base"}}}, "grpo.teachers", "1.20.0"),
    ],
)
def test_validate_names_the_release_that_a_setting_needs(project, changes, field, first):
    def refused(version):
        result = expspec("validate", project.spec("grpo", changes | {"stack.trl": version}), "--json")
        return result.findings("fail", "stack-supported")

    (finding,) = refused("1.5.1")
    assert finding["field"] == field and f"needs TRL {first.rpartition('.')[0]} or later" in finding["message"]
    assert refused(first) == []


def test_a_newer_release_is_allowed_with_a_warning(project):
    result = expspec("validate", project.spec("sft", {"stack.trl": "1.99.0"}), "--json")
    assert result.code == 0 and "newer than" in result.findings("warn", "stack-supported")[0]["message"]


def test_a_job_runs_on_a_newer_release_and_warns(project, monkeypatch):
    """The installed TRL, under the metadata of a later version."""
    project.write("later/trl-1.99.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: trl\nVersion: 1.99.0\n")
    monkeypatch.syspath_prepend(project / "later")
    (warning,) = train(project.spec("sft")).verified().findings("warn", "stack-supported")
    assert warning["message"].startswith("TRL 1.99.0 is newer than")


def test_a_key_of_a_newer_release_is_left_for_the_job_to_check(project):
    spec = project.spec("sft", {"stack.trl": "1.99.0", "trl.later_option": 3})
    assert api.load(spec).spec.trl == {"later_option": 3} and expspec("validate", spec).code == 0
    spec.write_text(spec.read_text().replace("1.99.0", NEWEST["trl"]))
    assert expspec("validate", spec, "--json").rules("fail") == {"key-known"}
