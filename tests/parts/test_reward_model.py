"""Reward models, and reward classes that hold one."""

import json
import threading

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from expspec.runtime.setup.reward_state import with_own_state
from support.fields import assert_every_field_is_noticed, fields_below
from support.models import QWEN3_8B, planned
from support.project import Project, prompts
from support.runs import in_ranks, same_weights, train

PLAIN_SCRIPT = """
import json, datasets, trl
folder = Path({folder!r})
arguments = json.loads((folder / "judged-run/bundle/plan.json").read_text())["trainer"]
rows = datasets.Dataset.from_list([json.loads(line) for line in (folder / "prompts.jsonl").open()])
config = trl.GRPOConfig(str(folder / "plain"), **arguments)
trainer = trl.GRPOTrainer(str(folder / "base"), str(folder / "judge"), config, rows)
trainer.train()
trainer.save_model()
"""
COUNTING = """
class Counting:
    def __init__(self):
        print("Counting is built", flush=True)
        self.seen = {"calls": 0}

    def __call__(self, completion_ids, **_):
        self.seen["calls"] += 1
        return [float(ids[0] % (1 + self.seen["calls"])) for ids in completion_ids]
"""
JUDGE = {"grpo.rewards": [{"model": {"path": "judge"}}]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_model):
    project = Project.create(tmp_path_factory.mktemp("judged") / "project", tiny_model)
    torch.manual_seed(1)
    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(project / "judge")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(project / "judge")
    project.rows("held.jsonl", prompts(20)[16:])
    return project


def test_a_reward_model_trains_the_weights_that_trl_alone_would(lab):
    run = train(lab.spec("grpo", JUDGE | {"data.eval.path": "held.jsonl", "train.steps": 2}, name="judged.yaml"))
    assert run.verified().json["updates"]["effective"] == 2
    assert "rewards/reward_model/mean" in run.record.steps[0].metrics
    assert all(event["mean"] for event in run.record.events("evaluation"))
    assert fields_below("grpo.rewards.model") <= assert_every_field_is_noticed(run)
    log = lab / "plain.log"
    assert in_ranks(PLAIN_SCRIPT.format(folder=str(lab.folder)), log) == [0], log.read_text()
    assert same_weights(run.folder / "model", lab / "plain")


def test_the_reward_model_is_pinned(lab, project):
    spec = project.spec("grpo", {"grpo.rewards": [{"model": {"path": "base"}}]})
    assert spec.read_text().count("sha256") == 3
    (failure,) = project.validate("grpo", {"grpo.rewards": [{"model": {"path": "base"}}]}).findings("fail")
    assert failure["rule"] == "reward-model-scores" and "LlamaForCausalLM" in failure["message"]


def reward_model(project, **config):
    config = QWEN3_8B | {"architectures": ["Qwen3ForSequenceClassification"]} | config
    file = project.write("judge.json", json.dumps(config))
    return {"grpo.rewards": [{"model": {"repo": "org/judge", "revision": "b" * 40, "config": file.name}}]}


def test_the_memory_plan_has_it_without_an_output_head(project):
    result = planned(project, QWEN3_8B, reward_model(project) | {"lora": {}}, "grpo")
    (memory,) = (finding for finding in result.json["findings"] if finding["rule"] == "memory-fits")
    assert memory["observed"]["parts"]["reward models"] == 2 * (8_190_735_360 - 151936 * 4096)


def test_a_classifier_with_two_labels_is_refused(project):
    changes = reward_model(project, id2label={"0": "bad", "1": "good"}) | {"lora": {}}
    (failure,) = planned(project, QWEN3_8B, changes, "grpo").findings("fail")
    assert failure["message"] == "The model has 2 labels, and a reward is one score."


def test_a_reward_class_is_built_once_and_held_out_scoring_leaves_its_state_alone(lab):
    lab.write("counting.py", COUNTING)
    changes = {"grpo.rewards": [{"function": "counting.py:Counting"}], "train.steps": 2}
    scored = train(lab.spec("grpo", changes | {"data.eval.path": "held.jsonl"}, name="scored.yaml"))
    assert scored.log.count("Counting is built") == 1
    assert same_weights(scored.folder / "model", train(lab.spec("grpo", changes, name="alone.yaml")).folder / "model")


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)


def test_a_copy_shares_models_and_nothing_else():
    reward = Holder(inner=Holder(model=torch.nn.Linear(1, 1)), history=[1])
    copy = with_own_state(reward)
    assert copy.inner.model is reward.inner.model and copy.history is not reward.history
    assert with_own_state(Holder(lock=threading.Lock())) is None
    assert with_own_state(Holder(count=lambda: reward.history.append(1))) is None
