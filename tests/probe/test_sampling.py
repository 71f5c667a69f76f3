"""Probes with the real trainer."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from support.agents import agent_spec
from support.cli import ROOT, expspec
from support.engines import spec_under
from support.probing import probe
from support.project import REWARDS, prompts
from support.record import read_record
from support.runs import train
from support.teachers import TEACHERS, with_teachers
from support.vision import vision_project

MORE = """
import asyncio


async def judge(completion_ids, **kwargs):
    await asyncio.sleep(0.02)
    return [None if ids[0] % 3 == 0 else 0.5 for ids in completion_ids]


def tagged(completions, **kwargs):
    return [float("<a>" in chat[0]["content"]) for chat in completions]


def wordy(completions, **kwargs):
    return [len(chat[0]["content"].split()) for chat in completions]


def needs_text(completions, **kwargs):
    return [float(chat[0]["content"].split()[0] == "w1") for chat in completions]


def broken(completions, **kwargs):
    raise KeyError("answer")
"""
ZEROING = """
from trl import GRPOTrainer


class Zeroing(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        rollout = super()._generate_and_score_completions(inputs)
        return rollout | {"advantages": 0 * rollout["advantages"]}
"""
# The tiny model seldom ends a completion. With these stop tokens it nearly always does.
STOPS = {"eos_token_id": [1, *range(48, 64)]}
NO_OPTIMIZER_STEP = "import torch\ntorch.optim.AdamW.step = torch.Tensor.backward = None"


def rewards(*names):
    return {"grpo.rewards": [{"function": f"rewards.py:{name}"} for name in names]}


@pytest.fixture
def lab(project):
    project.write("rewards.py", REWARDS + MORE)
    return project


def test_the_first_rollout_is_the_runs_own_and_nothing_is_trained(lab):
    """Two ranks, an adapter to start from, a temperature, weights, an async reward and one that never fires."""
    first = train(lab.spec("sft", {"lora.rank": 2, "train.learning_rate": 0.1, "train.steps": 2}, name="first.yaml"))
    changes = rewards("sparse", "judge", "tagged") | {"grpo.temperature": 0.7, "grpo.prompts_per_rollout": 12}
    changes |= {"lora": {"rank": 2, "start_from": {"path": "first-run/model"}}, "grpo.rewards.0.weight": -2}
    spec = lab.spec("grpo", changes | {"target.devices_per_node": 2, "train.steps": 2, "train.batch_size": 48})
    first.verified()
    result = probe(spec, "--groups", 12, "--run-dir", lab / "probe", before=NO_OPTIMIZER_STEP)
    run = train(spec)
    figures, metrics = result.json["probe"], run.record.steps[0].metrics
    assert (result.code, result.json["purpose"]) == (0, "probe"), result.text
    assert (figures["groups"], figures["groups_with_signal"]) == (12, metrics["groups_with_signal"])
    assert figures["reward"]["mean"] == pytest.approx(metrics["reward"])
    assert figures["truncated"] == pytest.approx(metrics["completions/clipped_ratio"])
    for name, own in figures["rewards"].items():
        assert own["mean"] == pytest.approx(metrics[f"rewards/{name}/mean"])
        assert own["std"] == pytest.approx(metrics[f"rewards/{name}/std"], abs=1e-6)
    sampled = json.loads((run.folder / "rollouts.jsonl").read_text().splitlines()[0])
    assert read_record(lab / "probe").last("probe_rollout")["completions"] == sampled["completions"]
    assert figures["rewards"]["judge"]["seconds"] >= 0.02 and 0 < figures["rewards"]["judge"]["abstained"] < 1
    assert [finding["reward"] for finding in result.findings("warn", "reward-fires")] == ["tagged"]
    assert figures["made_up_answers"]["empty"]["groups"] == 12

    assert {path.name for path in (lab / "probe").iterdir()} == {"bundle", "probed", "record.jsonl"}
    assert expspec("verify", lab / "probe/bundle", lab / "probe", "--json").json["probe"] == figures
    for words in (["verify", spec], ["audit"], ["run", spec, "--resume", "--run-dir"]):
        refused = expspec(*words, lab / "probe")
        assert refused.code == 2 and "from a probe" in refused.text


def test_a_constant_reward_is_refused_and_leaves_no_folder(lab, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lab.rows("prompts.jsonl", [{"prompt": [{"role": "user", "content": f"[red]\x1b[2J w{n}"}]} for n in range(8)])
    changes = rewards("constant") | {"grpo.rewards.0.args": {"value": 0.35}, "grpo.prompts_per_rollout": 8}
    result = probe(lab.spec("grpo", changes), "--groups", 16, as_json=False)
    assert result.code == 1
    assert result.out.startswith("FAIL  None of 16 groups had signal: every completion got the same reward, 0.35.")
    assert "could have missed a signal in up to 17.1% of the groups" in result.out
    assert "[red]\\x1b[2J w" in result.out and "\x1b" not in result.out
    assert not (lab / "runs").exists() and not list(tmp_path.glob("expspec-probe-*"))


def test_made_up_answers_find_a_reward_for_length(lab):
    lab.write("base/generation_config.json", json.dumps(STOPS))
    changes = rewards("wordy") | {"grpo.prompts_per_rollout": 16, "grpo.max_completion_tokens": 32}
    result = probe(lab.spec("grpo", changes), "--groups", 16)
    found = {finding["observed"]: finding["reward"] for finding in result.findings("warn", "reward-resists-shortcuts")}
    assert (result.code, found) == (0, {"repeated": "wordy", "overlong": "wordy"})
    assert result.rules("warn") == {"reward-resists-shortcuts"}


def test_a_reward_that_raises_on_an_empty_answer_warns_and_one_that_always_does_fails(lab):
    changes = rewards("odd", "needs_text") | {"trl.generation_kwargs": {"suppress_tokens": list(range(8))}}
    result = probe(lab.spec("grpo", changes), "--groups", 2)
    (warning,) = result.findings("warn", "reward-scores-any-answer")
    assert result.code == 0 and warning["message"].startswith("On an empty answer, `needs_text` raised IndexError")

    result = probe(lab.spec("grpo", rewards("broken")))
    assert (result.code, result.json["summary"]) == (1, "`broken` raised KeyError: 'answer'")
    folder = Path(result.json["run_dir"])
    assert "in broken" in (folder / "error.txt").read_text()
    shutil.rmtree(folder.parent)


def test_masked_completions_are_no_signal(lab):
    never_ends = {"trl.generation_kwargs": {"suppress_tokens": [0, 1]}, "grpo.mask_truncated": True}
    result = probe(lab.spec("grpo", never_ends), "--groups", 2)
    assert (result.code, result.json["probe"]["groups_with_spread"]) == (1, 2)
    assert "truncated, and so masked" in result.json["summary"]


@pytest.mark.parametrize(("name", "code"), [("appgen", 0), ("appgen-score-only", 1)])
def test_the_appgen_twins(name, code):
    result = probe(ROOT / "specs" / "mini" / f"{name}.yaml", "--groups", 8)
    figures = result.json["probe"]
    assert result.code == code, result.text
    assert figures["groups_with_spread"] > 0 and figures["episodes"]["completed"] == 64
    assert list(figures["rewards"]) == ["environment", "shaping"]
    assert ("marked every episode as score-only" in result.json["summary"]) == bool(code)


def test_an_environment_that_only_raises_is_named(project, monkeypatch):
    monkeypatch.setenv("BREAK", "always")
    result = probe(agent_spec(project), "--groups", 2)
    assert result.code == 1 and "the emulator is gone" in result.json["summary"]


def test_teachers_give_a_signal_without_rewards(project):
    result = probe(with_teachers(project).spec("grpo", TEACHERS | {"grpo.rewards": ...}), "--groups", 12)
    figures = result.json["probe"]
    assert (result.code, figures["groups_with_signal"], figures["groups_with_spread"]) == (0, 12, 0)
    assert figures["teacher_kl"] > 0 and figures["rewards"] == {} and "groups-have-signal" not in result.rules("warn")


def test_dynamic_sampling_shows_the_groups_before_and_after_its_retries(project):
    project.rows("prompts.jsonl", prompts(64))
    changes = rewards("sparse") | {"grpo.prompts_per_rollout": 16, "grpo.dynamic_sampling": {"max_retries": 3}}
    figures = probe(project.spec("grpo", changes), "--groups", 16).json["probe"]
    assert figures["groups_before_retries"] < figures["groups_with_signal"]


@pytest.mark.slow
def test_images_a_reward_model_and_a_trainer_class(tmp_path, tiny_model):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    project = vision_project(tmp_path / "project")
    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(project / "judge")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(project / "judge")
    project.write("own.py", ZEROING)
    changes = {"grpo.rewards": [{"function": "rewards.py:odd"}, {"model": {"path": "judge"}}]}
    result = probe(project.spec("grpo", changes), "--groups", 2)
    assert result.code == 0, result.text
    figures = result.json["probe"]
    assert figures["rewards"]["reward_model"]["std"] > 0 and "[image]" in figures["completions"][0]["prompt"]
    assert list(figures["made_up_answers"]) == ["empty", "repeated"]  # every completion is overlong already
    result = probe(project.spec("grpo", {"trainer": {"function": "own.py:Zeroing"}}), "--groups", 2)
    assert result.code == 1 and "the trainer class gave no group advantages" in result.json["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_a_sharded_model_with_a_group_that_spans_two_ranks(project, strategy):
    spec = spec_under(project, strategy, "grpo", {"grpo.prompts_per_rollout": 3, "grpo.kl_beta": 0.1})
    result = probe(spec, "--groups", 6)
    assert result.code == 0, result.text
    figures = result.json["probe"]
    assert (figures["groups_with_signal"], figures["made_up_answers"]["empty"]["groups"]) == (6, 6)


def test_a_probe_that_is_asked_to_stop_has_no_verdict(project):
    stop = "from expspec.runtime.checkpoints import StopRequest\n"
    stop += "StopRequest.made = lambda self: self._file.exists() or self._file.touch()"
    result = probe(project.spec("grpo", rewards("constant")), before=stop)
    assert (result.code, result.json["summary"]) == (3, "The probe was asked to stop after 1 rollout.")


def test_sft_and_invalid_specs_start_no_job(project):
    result = expspec("probe", project.spec("sft"), "--json")
    assert (result.code, result.json["probe"]) == (0, None) and "expspec preview" in result.json["summary"]
    for method in ("sft", "grpo"):
        result = expspec("probe", project.spec(method, {"train.learning_rate": 0}), "--json")
        assert (result.code, result.rules("fail")) == (1, {"learning-rate-above-zero"})
    assert expspec("probe", project.write("bad.yaml", "expspec: 1\nnmae: x\n")).code == 1
