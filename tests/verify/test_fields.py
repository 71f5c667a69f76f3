"""Every experiment field takes effect, is observed, and cannot change without `diff` and `verify` noticing."""

import git
import pytest

from expspec.spec.base import marker
from expspec.spec.fields import declared
from support.fields import OWN_PARTS, assert_every_field_is_noticed, fields_below
from support.heldout import held_out_rows
from support.project import TEMPLATE
from support.runs import train
from support.twins import child_of

COMMON = {
    "seed": 5,
    "prompt.path": "system.txt",
    "chat_template.path": "chat.jinja",
    "train.schedule": "cosine",
    "train.optimizer": "adamw_torch",
    "train.weight_decay": 0.01,
    "train.max_grad_norm": 0.5,
    "train.save_every": 2,
    "train.activation_checkpointing": True,
    "stack.trl": "1.20.0",
    "trl.adam_beta2": 0.95,
    "trl.accelerator_config": {"even_batches": True},
}
CHANGES = {
    "sft": COMMON
    | {
        "train.steps": ...,
        "train.epochs": 0.5,
        "train.warmup_ratio": 0.1,
        "train.precision": "bf16-mixed",
        "train.batch_size": 2,
        "lora": {
            "rank": 2,
            "alpha": 3,
            "dropout": 0.1,
            "targets": ["v_proj", "q_proj"],
            "train_fully": ["norm"],
            "rslora": True,
        },
        "sft": {"max_tokens": 32, "loss_on": "assistant", "loss_type": "dft", "packing": True},
        "logging.report_to": "tensorboard",
        "data.eval.path": "held.jsonl",
        "data.extra_eval.again.path": "held.jsonl",
        "eval": {"every": "epoch", "early_stopping": {"patience": 1}},
    },
    "grpo": COMMON
    | {
        "code.git": ".",
        "train.warmup_steps": 1,
        "train.batch_size": 8,
        "train.save_every": 4,
        "grpo.rewards": [
            {"function": "rewards.py:odd", "weight": 0.3, "args": {"scale": 2}},
            {"builtin": "think_format_reward"},
        ],
        "grpo.kl_beta": 0.02,
        "grpo.temperature": 0.9,
        "grpo.top_p": 0.95,
        "grpo.top_k": 40,
        "grpo.loss_type": "dr_grpo",
        "grpo.clip_low": 0.1,
        "grpo.clip_high": 0.28,
        "grpo.iterations": 2,
        "grpo.scale_rewards": "none",
    },
}


@pytest.fixture(scope="module")
def runs(shared_project):
    shared_project.rows("held.jsonl", held_out_rows(2))
    shared_project.write("system.txt", "w50 w51")
    shared_project.write("chat.jinja", "w55 " + TEMPLATE)
    repository = git.Repo.init(shared_project.folder)
    repository.index.add(["rewards.py"])
    repository.index.commit("Add the rewards")
    return {m: train(shared_project.spec(m, changes, name=f"{m}.yaml")) for m, changes in CHANGES.items()}


@pytest.mark.parametrize("method", CHANGES)
def test_each_field_is_observed_and_noticed(runs, method):
    runs[method].verified()
    assert {"seed", "model", "prompt", "chat_template", "trl.adam_beta2"} <= assert_every_field_is_noticed(runs[method])


def test_the_settings_reach_the_outputs(runs):
    folder = runs["sft"].folder
    assert (folder / "model/chat_template.jinja").read_text() == "w55 " + TEMPLATE
    assert list(folder.rglob("events.out.tfevents*"))
    assert runs["sft"].record.last("begin")["observed"]["train.precision"] == "bf16-mixed"


@pytest.mark.parametrize(
    ("change", "code", "status", "field"),
    [
        ({"train.learning_rate": 1e-6}, 1, "fail", "train.learning_rate"),
        ({"trl.adam_beta2": ...}, 1, "fail", "trl.adam_beta2"),
        ({"trl.adam_beta1": 0.8}, 1, "fail", "trl.adam_beta1"),
        ({"prompt": ...}, 1, "fail", "prompt"),
        ({"lora.rank": 2}, 1, "fail", "lora"),
        ({"train.save_every": 1}, 1, "fail", "train.save_every"),
        ({"target.devices_per_node": 2}, 0, "warn", "target.devices_per_node"),
        ({"target.device": "H100"}, 0, "warn", "target.device"),
        ({"expect.patience": 50}, 0, "warn", "expect.patience"),
    ],
)
def test_a_spec_other_than_the_launched_one(shared_project, runs, change, code, status, field):
    result = runs["grpo"].verify(shared_project.spec("grpo", CHANGES["grpo"] | change, name="other.yaml"))
    assert result.code == code
    assert [finding["field"] for finding in result.findings(status, "setting-took-effect")] == [field]


def test_labels_may_change(shared_project, runs):
    labels = {"name": "renamed", "description": "new words", "logging.run_name": "x"}
    result = runs["grpo"].verify(shared_project.spec("grpo", CHANGES["grpo"] | labels, name="other.yaml"))
    assert (result.code, result.findings("warn", "setting-took-effect")) == (0, [])


def test_no_field_of_the_format_escapes(runs, tmp_path):
    """The twins, cut short, have between them every section that the two runs above lack."""
    covered = set().union(*map(assert_every_field_is_noticed, runs.values()))
    for twin in ("appgen", "ui-mopd-student", "evogame"):
        short = {"train": {"steps": 1, "epochs": None, "warmup_steps": 0, "save_every": None}}
        covered |= assert_every_field_is_noticed(train(child_of(twin, tmp_path, short), tmp_path / twin))
    wanted = {path for path, (kind, info) in declared().items() if kind == "experiment" and not marker(info, "pin")}
    only_hold_others = {"data", "train", "sft", "grpo", "grpo.environment.pool", "trl"}
    wanted -= fields_below(*OWN_PARTS)  # tests/parts trains with each of these
    wanted = {path for path in wanted if not {"filter", "map"} & set(path.split("."))}  # and tests/data with these
    assert sorted(wanted - covered - only_hold_others) == []
