"""Whole smoke tests on the CPU."""

import json
import shutil

import pytest
import yaml

from expspec.weights import read_headers
from support.agents import agent_spec
from support.cli import expspec
from support.heldout import held_out_rows
from support.hub import serving
from support.project import Project, pairs, prompts
from support.record import read_record
from support.smoking import passed, smoke

WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
CLUSTER = {
    "device": "H100",
    "devices_per_node": 8,
    "strategy": "fsdp2",
    "launcher": "slurm",
    "secrets": ["NO_SUCH_KEY"],
}


def config_only(project, name="base", **changes):
    """The tiny model's tokenizer, with a wide config and no weights."""
    folder = project / name
    if not folder.exists():
        shutil.copytree(project / "base", folder)
    (folder / "model.safetensors").unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text()) | WIDE | {"head_dim": 128, "num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture(scope="module")
def kept(tmp_path_factory, tiny_model):
    """A cluster's GRPO spec whose reward never varies, with a teacher, a reward model and a starting adapter."""
    project = Project.create(tmp_path_factory.mktemp("smoke") / "project", tiny_model)
    config_only(project)
    config_only(project, "teacher", num_hidden_layers=2)
    config_only(project, "judge", architectures=["LlamaForSequenceClassification"], id2label={"0": "score"})
    targets = r".*layers\.2\.self_attn\.q_proj"
    adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 16, "target_modules": targets}
    project.write("adapter/adapter_config.json", json.dumps(adapter))
    project.rows("held.jsonl", held_out_rows(20))
    changes = {
        "train": {"learning_rate": 1e-6, "steps": 500, "warmup_steps": 20, "save_every": 100},
        "lora": {"rank": 4, "targets": [targets], "start_from": {"path": "adapter"}},
        "grpo.prompts_per_rollout": 8,
        "grpo.max_completion_tokens": 512,
        "grpo.mask_truncated": True,
        "grpo.rewards": [{"function": "rewards.py:constant"}, {"model": {"path": "judge"}, "weight": 0}],
        "grpo.teachers": {"big": {"path": "teacher"}},
        "data.eval": {"path": "held.jsonl"},
        "expect": {"min_updates": 400, "min_score": 5, "fail_on": ["completions-finish"]},
        "logging.report_to": ["wandb"],
        "trl": {"push_to_hub": True, "hub_model_id": "me/model", "tf32": True},
        "target": CLUSTER,
    }
    spec = project.spec("grpo", changes)
    return project, spec, passed(spec, "--run-dir", "kept")


def test_a_clusters_spec_runs_without_weights_gpus_or_signal(kept):
    project, spec, result = kept
    assert result.json["updates"] == {"steps": 2, "applied": 2, "effective": 2}
    assert (result.json["purpose"], "digest" in result.json) == ("smoke", False)
    assert result.json["smoke"]["tried"] == {
        "data": "16 training rows read and checked",
        "training": "2 steps of 8 sequences",
        "checkpoint": "saved at step 1, and resumed in a new process",
        "evaluation": "at steps 0 and 2",
        "export": "saved, and merged into the base",
    }
    assert [event["items"] for event in read_record(project / "kept").events("evaluation")] == [4, 4]
    validated = expspec("validate", spec, "--json")
    assert result.rules("warn") <= validated.rules("warn"), result.findings("warn")
    assert "resume-loads-checkpoint" in result.rules("pass")


def test_it_says_what_it_left_out(kept):
    left_out = kept[2].json["smoke"]["not_tried"]
    assert left_out["site"] == "slurm, 8 H100s, fsdp2, $NO_SUCH_KEY; add `--on-target`"
    assert left_out["settings"].split(", ") == [
        *("trl.push_to_hub", "trl.hub_model_id", "trl.tf32", "train.precision", "grpo.mask_truncated"),
        "logging.report_to",
    ]


def test_every_model_gets_a_narrow_copy_with_its_vocabulary_and_its_layers(kept):
    copies = kept[0] / "kept/copies"
    assert read_headers(copies / "model")["model.embed_tokens.weight"].shape == (64, 32)
    assert read_headers(copies / "grpo.rewards.1.model")["score.weight"].shape == (1, 32)
    assert not any("layers.2" in name for name in read_headers(copies / "grpo.teachers.big"))
    for adapter in (copies / "lora.start_from", kept[0] / "kept/model"):
        assert {name.split(".lora_")[0] for name in read_headers(adapter)} == {
            "base_model.model.model.layers.2.self_attn.q_proj"
        }


def test_nothing_goes_to_a_tracker_or_the_hub(kept):
    plan = json.loads((kept[0] / "kept/bundle/plan.json").read_text())
    assert plan["trainer"]["report_to"] == [] and not {"push_to_hub", "hub_model_id"} & plan["trainer"].keys()
    assert "export WANDB_MODE=disabled" in (kept[0] / "kept/bundle/launch.sh").read_text()


@pytest.mark.parametrize(
    "words",
    [
        ["verify", "spec.yaml", "kept"],
        ["verify", "kept", "kept"],
        ["verify", "spec.yaml", "elsewhere"],
        ["audit", "kept"],
        ["audit", "kept/checkpoint-1"],
        ["audit", "kept/record.jsonl", "--log-only"],
        ["audit", "elsewhere"],
        ["card", "kept"],
        ["attest", "kept"],
        ["push", "kept"],
        ["report", "kept", "--out", "report.html"],
        ["compare", "kept", "--vary", "seed"],
        ["merge", "kept", "--out", "merged"],
        ["eval", "kept"],
        ["run", "real.yaml", "--run-dir", "kept", "--resume"],
    ],
    ids=" ".join,
)
def test_no_command_takes_it_for_a_run(kept, tiny_model, monkeypatch, words):
    project = kept[0]
    monkeypatch.chdir(project.folder)
    shutil.copytree("kept/model", "elsewhere", dirs_exist_ok=True)
    project.spec("sft", {"model": {"path": str(tiny_model)}}, name="real.yaml")
    result = expspec(*words)
    assert (result.code, "is from a smoke test" in result.text) == (2, True), result.text


def test_only_its_own_bundle_gets_its_verdict_and_ls_marks_it(kept):
    folder = kept[0] / "kept"
    assert expspec("verify", folder / "bundle", folder, "--json").json["summary"].startswith("Smoke test")
    (listed,) = expspec("ls", folder, "--json").json["runs"]
    assert (listed["purpose"], listed["verdict"]) == ("smoke", "unverified")
    assert "in use already" in smoke(kept[1], "--run-dir", folder).json["summary"]
    assert "(smoke)" in expspec("ls", folder).out and not (folder / "spec.yaml").exists()


def test_no_run_starts_from_its_weights(kept):
    project = kept[0]
    shutil.copytree(project / "kept/model", project / "copied", dirs_exist_ok=True)
    lora = yaml.safe_load(kept[1].read_text())["lora"] | {"start_from": {"path": "copied"}}
    spec = project.spec("sft", {"model": {"path": "kept/copies/model"}, "lora": lora}, name="next.yaml")
    (finding,) = expspec("validate", spec, "--json").findings("fail", "ancestors-verified")
    assert "smoke test" in finding["message"]


def test_a_hub_model_is_tried_without_its_weights_and_leaves_none_behind(project, tmp_path):
    long = [row | {"prompt": [{"role": "user", "content": "w9 " * 900}]} for row in pairs(6)]
    project.rows("pairs.jsonl", long + pairs(6))
    with serving(tmp_path / "caches") as hub:
        hub.publish("org/model", project / "base")
        result = passed(project.spec("sft", {"model": {"repo": "org/model"}, "train.steps": ..., "train.epochs": 3}))
        assert not list(hub.cache.rglob("*.safetensors"))
    folder = project / result.json["run_dir"]
    assert folder == project / "runs/.smoke/tiny-sft" and not list(folder.rglob("*.safetensors"))
    assert all(step["tokens"] < 100 for step in read_record(folder).events("step"))
    assert expspec("ls", project / "runs", "--json").json["runs"] == []


def test_an_error_in_a_reward_points_at_the_users_file(project):
    project.write("rewards.py", "def odd(completions, **_):\n    return [float(c[0]['text']) for c in completions]\n")
    result = smoke(project.spec("grpo"))
    (finding,) = result.findings("fail")
    assert (result.code, finding["file"], finding["line"], finding["field"]) == (1, "rewards.py", 2, "grpo.rewards.0")
    assert "KeyError" in result.json["summary"] and (project / result.json["run_dir"] / "error.txt").is_file()


@pytest.mark.slow
def test_a_callback_that_fails_only_on_a_resume_is_found(project):
    source = "from transformers import TrainerCallback\n\n\nclass Fresh(TrainerCallback):\n"
    project.write(
        "own.py",
        f"{source}    def on_train_begin(self, args, state, control, **_):\n        1 / (1 - state.global_step)\n",
    )
    result = smoke(project.spec("sft", {"callbacks": [{"function": "own.py:Fresh"}]}))
    assert (result.code, result.json["smoke"]["tried"]["checkpoint"]) == (1, "saved at step 1")
    assert "ZeroDivisionError" in result.json["summary"]


def test_an_environment_whose_every_step_fails_is_found(project):
    spec = agent_spec(project, {"target.env": {"BREAK": "always"}})
    (finding,) = smoke(spec).findings("fail")
    assert (finding["rule"], finding["file"]) == ("environment-works", "agent.yaml")


def test_the_rules_see_shaped_rows_with_the_real_specs_sizes(project):
    project.write("prep.py", "def few(row):\n    return row['prompt'][0]['content'][:3] in ('w1 ', 'w2 ', 'w3 ')\n")
    project.rows("prompts.jsonl", prompts(16))
    result = smoke(
        project.spec("grpo", {"grpo.prompts_per_rollout": 8, "data.train.filter": {"function": "prep.py:few"}})
    )
    (finding,) = result.findings("fail")
    assert (finding["rule"], finding["file"], finding["expected"]) == ("enough-rows", "spec.yaml", 8)


def test_a_missing_import_fails_at_its_field(project):
    project.write("rewards.py", "import absent_package\n\n\ndef odd(completions, **_): ...\n")
    result = smoke(project.spec("grpo"))
    (finding,) = result.findings(rule="imports-available")
    assert (result.code, finding["status"], finding["file"]) == (1, "fail", "spec.yaml")


@pytest.mark.parametrize("launcher", ["kubernetes", "skypilot"])
def test_a_target_that_cannot_be_started_from_here_gets_a_bundle(project, launcher):
    target = {"launcher": launcher, "image": "registry.example/train:1"}
    spec = project.spec("sft", {f"target.{key}": value for key, value in target.items()})
    results = [smoke(spec, "--on-target", "--run-dir", name) for name in ("first", "second")]
    (finding,) = results[0].findings("unverified")
    assert (results[0].code, f"{launcher}.yaml" in finding["fix"]) == (3, True)
    first, second = (json.loads((project / name / "plan.json").read_text()) for name in ("first", "second"))
    assert first["purpose"] == "smoke" and first["spec"]["name"] not in ("tiny-sft", second["spec"]["name"])
    assert "expspec.runtime.smoke" in (project / "first/launch.sh").read_text()


def test_a_model_that_cannot_be_shrunk_is_no_verdict_on_the_job(project):
    config_only(project, vocab_size=20_000_000)
    result = smoke(project.spec("sft", {"lora.rank": 2, "target": CLUSTER}))
    (finding,) = result.findings("unverified")
    assert (result.code, finding["rule"], finding["field"]) == (3, "model-can-be-shrunk", "model")
