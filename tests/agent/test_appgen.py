"""The published AppGen experiment: its contract, its twins, and run folders shaped like its own."""

import shutil

import pytest

from expspec import api
from support.agents import agent_spec
from support.cli import ROOT, expspec
from support.fields import assert_every_field_is_noticed
from support.runs import train
from support.tensors import grpo_entries, language_model, write_log, write_model

V38 = ROOT / "specs" / "appgen-grpo-v38.yaml"
TWIN, SCORE_ONLY = (ROOT / "specs" / "mini" / f"{name}.yaml" for name in ("appgen", "appgen-score-only"))
PUBLISHED = {
    "model.repo": "namhokaist/appgen-qwen3-vl-8b-sft-ngc-amex-avariant-E-ngc-lr2p5e7-1ep",
    "model.revision": "6cdf0aa413850771f9a6f4c4da38f53d9d060f1c",
    "code.revision": "750fce45b6dfb8550c352be950582a1bbccd654d",
    "prompt.sha256": "8795391af87a58a1670a33ae3f3e568e2af46899bc9b93fdc795c5f1fbbedfaf",
    "prompt.bytes": 4041,
    "data.train.0.repo": "luca0621/appgen-training-data",
    "data.train.0.revision": "e96ee5f9f53b394a23ca1ce1912cb9ad40720842",
    "data.sampling.replay_probability": 0,
    "data.sampling.adaptive_replay": False,
    "data.sampling.ucb": False,
    "train.learning_rate": 2e-7,
    "train.steps": 100,
    "train.batch_size": 64,
    "train.save_every": 10,
    "eval.every": 10,
    "grpo.group_size": 8,
    "grpo.prompts_per_rollout": 8,
    "grpo.shaping.emit": "deltas",
    "grpo.environment.max_steps": 25,
    "grpo.environment.history": 10,
    "grpo.environment.order": "text-first",
    "grpo.environment.coordinates": 999,
    "grpo.environment.prompt_profile": "androidworld_legacy",
    "grpo.environment.pool.requested": 331,
    "grpo.environment.pool.min_valid": 327,
    "grpo.environment.data.goals.repo": "luca0621/appgen-sft-data",
    "grpo.environment.data.goals.revision": "c195ae15abd3d6aaa07f971b8d732e7a28fa8dbf",
    "grpo.environment.data.goals.file": "sft_qwen3_UNIFIED.json",
    "grpo.environment.data.goals.sha256": "0f6817d5c522d629437389aeec02d4d4f1fa88e7b10dd9770ad9d9569557f8bf",
    "grpo.environment.data.goals.rows": 2768,
    "target.device": "B200",
    "target.devices_per_node": 4,
    "logging.report_to.0": "wandb",
    "logging.run_name": "uedgpo_q3_model_e_awlegacy_random_dense_v38_b200x4_s100_20260728",
}


def test_v38_carries_every_published_pin_and_setting():
    spec = api.load(V38).spec.model_dump()
    for path, expected in PUBLISHED.items():
        value = spec
        for part in path.split("."):
            value = value[int(part) if part.isdecimal() else part]
        assert value == expected, path
    assert len(spec["data"]["sampling"]["by"]) > 1


def test_v38_compiles_offline_and_fits_four_b200s(tmp_path):
    result = expspec("compile", V38, "--offline", "--out", tmp_path / "bundle", "--json")
    assert (result.code, result.rules("warn")) == (0, {"shaping-gives-credit"})
    assert {"memory-fits", "batch-splits-evenly"} <= result.rules("pass")
    assert "750 tensors and 8,767,123,696 elements" in expspec("validate", V38, "--offline").out


def test_the_score_only_twin_stops_at_patience_and_names_the_cause(tmp_path):
    run = train(SCORE_ONLY, tmp_path / "run")
    result = run.verify()
    cause = "the environment marked every episode as score-only"
    assert (result.code, result.json["summary"]) == (1, f"No update happened in the first 5 steps: {cause}.")
    assert result.json["updates"] == {"steps": 5, "applied": 5, "effective": 0}
    assert result.json["weights"]["changed_elements"] == 0
    assert all(step.metrics["groups_with_signal"] for step in run.record.steps), "the scores themselves did differ"
    assert (result.json["environment"]["tasks_requested"], result.json["environment"]["tasks_valid"]) == (66, 64)


@pytest.mark.slow
def test_the_twin_learns(tmp_path):
    run = train(TWIN, tmp_path / "run")
    run.verified()
    first, *_, last = run.record.events("evaluation")
    assert first["mean"] < 0.1 < 0.5 < last["mean"]
    assert_every_field_is_noticed(run)


def test_a_run_like_the_published_one_fails_and_first_says_that_no_update_happened(project):
    changes = {"train.steps": 100, "train.save_every": 10, "expect.patience": 101, "grpo.max_completion_tokens": 1}
    changes |= {"grpo.environment.max_steps": 1, "grpo.environment.args.score_only": True, "grpo.group_size": 2}
    run = train(agent_spec(project, changes))
    assert (run.codes, len(run.record.steps), len(list(run.folder.glob("checkpoint-*")))) == ([0], 100, 10)
    result = expspec("verify", run.spec, run.folder)
    assert result.code == 1
    assert result.out.splitlines()[0] == (
        "FAIL  No update happened in 100 steps: the environment marked every episode as score-only."
    )
    assert run.verify().json["weights"]["changed_tensors"] == 0


@pytest.mark.parametrize(
    "logged",
    [{"grad_norm": 0.0, "loss": 0.0}, {"grad_norm": ..., "loss": ...}, {}],
    ids=["zero gradients", "rewards only", "a healthy log"],
)
def test_so_does_such_a_folder_that_expspec_did_not_make(tmp_path, logged):
    base, run = write_model(tmp_path / "base", language_model(), "BF16"), tmp_path / "run"
    entries = grpo_entries(100, learning_rate=2e-7, **logged)
    for step in range(10, 101, 10):
        write_log(shutil.copytree(base, run / f"checkpoint-{step}"), entries[:step], max_steps=100, save_steps=10)
    write_log(shutil.copytree(base, run, dirs_exist_ok=True), entries, max_steps=100, save_steps=10)
    result = expspec("verify", V38, run, "--base", base)
    assert result.code == 1
    assert result.out.startswith("FAIL  No update happened")
