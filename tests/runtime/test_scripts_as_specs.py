"""Plain TRL scripts, in the styles that people write them, give the same weights as specs that name their functions."""

import re

import pytest
import yaml

from support.cli import ROOT, expspec
from support.project import WORDS
from support.runs import in_ranks, same_weights, train

# A notebook: everything at the top level, with a lambda and a global tokenizer.
NOTEBOOK = """
from datasets import load_dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

tokenizer = AutoTokenizer.from_pretrained("base")
RULES = "w50 w51"

def last_word(text):
    return text.split()[-1]

def to_chat(row):
    chat = [{"role": "system", "content": RULES}, {"role": "user", "content": row["question"]}]
    return {"prompt": chat, "answer": last_word(row["answer"])}

rows = load_dataset("json", data_files="questions.jsonl", split="train[10:90%]")
rows = rows.filter(lambda row: row["level"] != 1)
rows = rows.map(to_chat, remove_columns=["question"]).shuffle(seed=5).select(range(12))

def mentions(completions, answer, **kwargs):
    return [float(wanted in chat[0]["content"].split()) for chat, wanted in zip(completions, answer)]

def varied(completions, level, **kwargs):
    return [len(set(chat[0]["content"])) / 10 if hard else None for chat, hard in zip(completions, level)]

def ends(completion_ids, **kwargs):
    return [float(ids[-1] == tokenizer.eos_token_id) for ids in completion_ids]

args = GRPOConfig(
    "plain", learning_rate=3e-3, max_steps=3, per_device_train_batch_size=8, gradient_accumulation_steps=2,
    max_completion_length=8, reward_weights=[2.0, 0.5, 1.0], lr_scheduler_type="cosine", adam_beta2=0.99,
    importance_sampling_level="sequence", bf16=False, use_cpu=True,
)
trainer = GRPOTrainer("base", [mentions, varied, ends], args, rows, processing_class=tokenizer)
trainer.train()
trainer.save_model()
"""

# A research script: a subclass with an object of its own, a callback, and an adapter to continue.
RESEARCH = """
import dataclasses
import datasets, peft, transformers, trl

@dataclasses.dataclass
class Limits:
    lowest: float = -10.0

class Clipper:
    def __init__(self, limits: Limits):
        self.lowest = limits.lowest

def doubled(reward):
    return lambda **given: [2 * score for score in reward(**given)]

class ClippedTrainer(trl.GRPOTrainer):
    def __init__(self, *args, clipper, **kwargs):
        super().__init__(*args, **kwargs)
        self.clipper = clipper
        self.reward_funcs = [doubled(reward) for reward in self.reward_funcs]

    def compute_loss(self, model, inputs, **kwargs):
        clipped = inputs["advantages"].clamp(min=self.clipper.lowest)
        return super().compute_loss(model, inputs | {"advantages": clipped}, **kwargs)

class Shrink(transformers.TrainerCallback):
    def __init__(self, factor):
        self.factor = factor

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data *= self.factor

def main():
    modulus = 3

    def multiples(completion_ids, **kwargs):
        return [float(sum(token % modulus == 0 for token in ids)) for ids in completion_ids]

    base = transformers.AutoModelForCausalLM.from_pretrained("base", dtype="float32")
    model = peft.PeftModel.from_pretrained(base, "first-run/model", is_trainable=True)
    args = trl.GRPOConfig(
        "plain", learning_rate=3e-3, max_steps=3, per_device_train_batch_size=16, max_completion_length=8,
        beta=0.04, bf16=False, use_cpu=True,
    )
    rows = datasets.load_dataset("json", data_files="prompts.jsonl", split="train")
    trainer = ClippedTrainer(model, multiples, args, rows, callbacks=[Shrink(0.99)], clipper=Clipper(Limits(-0.25)))
    trainer.train()
    trainer.save_model()

if __name__ == "__main__":
    main()
"""

# SFT under `__main__`, with a batched map and then a `formatting_func`.
SFT = """
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

if __name__ == "__main__":
    FORM = "w52 {} w53 {}"

    def repeated(batch):
        return {"answer": [" ".join([text] * (1 + level)) for text, level in zip(batch["answer"], batch["level"])]}

    def as_text(row):
        return FORM.format(row["question"], row["answer"])

    rows = load_dataset("json", data_files="questions.jsonl", split="train").map(repeated, batched=True)
    args = SFTConfig("plain", learning_rate=3e-3, num_train_epochs=1, max_length=9, bf16=False, use_cpu=True)
    lora = LoraConfig(r=4, task_type="CAUSAL_LM")
    trainer = SFTTrainer("base", args, train_dataset=rows, formatting_func=as_text, peft_config=lora)
    trainer.train()
    trainer.save_model()
"""


@pytest.fixture(autouse=True)
def _questions(project):
    rows = [{"question": f"w{i} w{i % 5}", "answer": f"w9 {WORDS[i * 3 % 56]}", "level": i % 3} for i in range(40)]
    project.rows("questions.jsonl", rows)


def taken(symbol, **options):
    return {"function": f"script.py:{symbol}", "definitions_only": True, **options}


def assert_same_weights(project, script, method, changes):
    project.write("script.py", script)
    run = train(project.spec(method, {"seed": 42, "train.activation_checkpointing": True} | changes))
    updates = run.verified().json["updates"]
    assert updates["effective"] == updates["steps"] > 1
    source = f"""
import datasets, runpy
os.chdir({str(project.folder)!r})
datasets.config.HF_DATASETS_CACHE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = Path("cache").resolve(), False
runpy.run_path("script.py", run_name="__main__")
"""
    assert in_ranks(source, project / "plain.log") == [0], (project / "plain.log").read_text()
    assert same_weights(run.folder / "model", project / "plain")


def test_a_notebook_that_shapes_its_rows_and_sums_rewards(project):
    data = {"path": "questions.jsonl", "split": "train[10:90%]", "shuffle": 5, "limit": 12}
    data |= {"filter": taken("lambda_17"), "map": taken("to_chat", remove_columns=["question"])}
    changes = {"data.train": data, "train.steps": 3, "train.schedule": "cosine", "target.micro_batch_size": 8}
    changes |= {"grpo.rewards": [taken("mentions", weight=2), taken("varied", weight=0.5), taken("ends")]}
    changes |= {"trl": {"adam_beta2": 0.99, "importance_sampling_level": "sequence"}}
    assert_same_weights(project, NOTEBOOK, "grpo", changes)


def test_a_subclass_and_a_callback_that_continue_an_adapter(project):
    train(project.spec("sft", {"lora.rank": 4, "train.steps": 2}, name="first.yaml")).verified()
    changes = {
        "trainer": taken("ClippedTrainer", functions={"clipper": taken("Clipper", args={"limits": {"lowest": -0.25}})}),
        "callbacks": [taken("Shrink", args={"factor": 0.99})],
        "grpo.rewards": [taken("multiples")],
        "lora": {"rank": 4, "start_from": {"path": "first-run/model"}},
    }
    changes |= {"grpo.kl_beta": 0.04, "train.steps": 3, "target.micro_batch_size": 16}
    assert_same_weights(project, RESEARCH, "grpo", changes)


def test_a_subclass_that_replaces_a_reward_is_stopped(project):
    project.write("script.py", RESEARCH.replace("doubled(reward) for", "doubled(lambda **given: [1]) for"))
    run = train(project.spec("grpo", {"trainer": taken("ClippedTrainer", args={"clipper": None})}))
    (failure,) = run.verify().findings("fail", "setting-took-effect")
    assert (failure["field"], failure["observed"], run.record.steps) == ("grpo.rewards.0", "another function", [])


def test_sft_with_a_batched_map_and_a_formatting_func(project):
    changes = {
        "data.train": {"path": "questions.jsonl", "map": [taken("repeated", batched=True), taken("as_text")]},
        "lora": {"rank": 4, "alpha": 8, "targets": ["q_proj", "v_proj"]},
    }
    changes |= {"train.steps": ..., "train.epochs": 1, "sft.max_tokens": 9, "target.micro_batch_size": 8}
    assert_same_weights(project, SFT, "sft", changes)


def test_the_manuals_example_validates(project):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/from-a-script.md").read_text(), re.DOTALL))
    project.write("train.py", blocks["python"])
    spec = yaml.safe_load(blocks["yaml"]) | {"model": {"path": "base"}}
    data = {key: value for key, value in spec["data"]["train"].items() if key not in ("repo", "subset")}
    spec["data"]["train"] = data | {"path": "questions.jsonl"}
    path = project.write("spec.yaml", yaml.safe_dump(spec))
    for command in ("pin", "validate"):
        result = expspec(command, path)
        assert result.code == 0, result.text
