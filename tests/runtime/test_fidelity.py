"""A bundle trains exactly as plain TRL does, and a script of the user's own can have the recorder too."""

import pytest

from support.cli import expspec
from support.runs import in_ranks, same_weights, train

# Written out by hand, so that it shares nothing with the compiler.
PLAIN = """
import json, sys, datasets, peft, trl
sys.path.insert(0, FOLDER)
import rewards
common = dict(output_dir=FOLDER + "/plain", seed=3, learning_rate=3e-3, max_steps=4, bf16=False, use_cpu=True,
              per_device_train_batch_size=4, gradient_accumulation_steps=2 // RANKS, weight_decay=0.1,
              save_strategy="no")
def rows(name):
    return datasets.Dataset.from_list([json.loads(line) for line in open(f"{FOLDER}/{name}.jsonl")])
lora = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM") if LORA else None
if METHOD == "sft":
    trainer = trl.SFTTrainer(FOLDER + "/base", trl.SFTConfig(**common), train_dataset=rows("pairs"), peft_config=lora)
else:
    args = trl.GRPOConfig(**common, num_generations=8, generation_batch_size=16, max_completion_length=8, beta=0.04)
    trainer = trl.GRPOTrainer(FOLDER + "/base", getattr(rewards, REWARD), args, rows("prompts"), peft_config=lora)
if WATCHED:
    from expspec.runtime import ExpspecCallback
    trainer.add_callback(ExpspecCallback(trainer, patience=3))
trainer.train()
trainer.save_model()
"""


def plain_trl(project, method, *, lora=False, ranks=1, reward="odd", watched=False):
    names = {"FOLDER": str(project.folder), "METHOD": method, "LORA": lora, "RANKS": ranks}
    names |= {"REWARD": reward, "WATCHED": watched}
    source = "".join(f"{name} = {value!r}\n" for name, value in names.items()) + PLAIN
    return in_ranks(source, project / "plain.log", ranks)


@pytest.mark.parametrize(
    ("method", "lora", "ranks"),
    [("sft", False, 1), ("sft", True, 1), ("grpo", False, 1), ("grpo", True, 1), ("sft", True, 2), ("grpo", False, 2)],
)
def test_a_bundle_gives_the_weights_of_plain_trl(project, method, lora, ranks):
    changes = {"seed": 3, "train.batch_size": 8, "train.weight_decay": 0.1, "train.activation_checkpointing": True}
    changes |= {"target.micro_batch_size": 4, "target.devices_per_node": ranks}
    changes |= ({"lora.rank": 4} if lora else {}) | ({"grpo.kl_beta": 0.04} if method == "grpo" else {})
    run = train(project.spec(method, changes))
    assert plain_trl(project, method, lora=lora, ranks=ranks) == [0] * ranks, (project / "plain.log").read_text()
    assert same_weights(run.folder / "model", project / "plain")
    assert run.verified().json["updates"] == {"steps": 4, "applied": 4, "effective": 4}
    assert (len(run.record.segments), run.record.last("begin")["ranks"]) == (1, ranks)


def test_two_ranks_count_the_tokens_of_both(project):
    specs = [project.spec("sft", {"target.devices_per_node": ranks}, name=f"{ranks}.yaml") for ranks in (1, 2)]
    one, two = (train(spec).record.steps for spec in specs)
    assert [step.signal for step in one] == [step.signal for step in two]
    assert [step.loss for step in one] == pytest.approx([step.loss for step in two], rel=1e-4)


def test_two_ranks_stop_together(project):
    changes = {"target.devices_per_node": 2, "expect.patience": 2, "grpo.rewards.0.function": "rewards.py:constant"}
    run = train(project.spec("grpo", changes))
    assert (run.codes, run.verify().json["updates"]) == ([0, 0], {"steps": 2, "applied": 2, "effective": 0})


def test_the_callback_gives_a_script_a_record_that_audit_reads(project):
    assert plain_trl(project, "grpo", watched=True) == [0], (project / "plain.log").read_text()
    result = expspec("audit", project / "plain", "--json")
    assert (result.code, result.json["updates"]) == (0, {"steps": 4, "applied": 4, "effective": 4})


def test_the_callback_stops_a_scripts_dead_run_and_fails_it(project):
    assert plain_trl(project, "grpo", reward="constant", watched=True) == [1]
    assert "No update happened in the first 3 steps" in (project / "plain.log").read_text()
    result = expspec("audit", project / "plain", "--json")
    assert (result.code, result.json["updates"]["effective"]) == (1, 0)


def test_the_callback_keeps_the_adapter_that_a_script_continued_from(project):
    first = train(project.spec("sft", {"lora.rank": 2})).folder / "model"
    source = f"""
import datasets, peft, trl
from expspec.runtime import ExpspecCallback
from support.project import pairs
model = peft.AutoPeftModelForCausalLM.from_pretrained({str(first)!r}, is_trainable=True)
args = trl.SFTConfig({str(project / "second")!r}, max_steps=2, learning_rate=0, use_cpu=True, bf16=False)
trainer = trl.SFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(pairs(16)))
trainer.add_callback(ExpspecCallback(trainer))
trainer.train()
trainer.save_model()
"""
    assert in_ranks(source, project / "log") == [0], (project / "log").read_text()
    assert "weights-changed" in expspec("audit", project / "second", "--json").rules("fail")
