"""Published recipes, and one of our own all the way to a verdict."""

import math

import pytest
import yaml

from expspec.spec.loader import load
from support.cli import SHARED, expspec, needs_shared
from support.runs import train

PUBLIC = SHARED / "public/trl_recipes"
OLD_RECIPE = """
model_name_or_path: base
model_revision: main
torch_dtype: float32
attn_implementation: flash_attention_2
dataset_name: questions.jsonl
dataset_prompt_column: problem
system_prompt: "w1 w2"
bf16: false
use_vllm: true
vllm_device: auto
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs:
  use_reentrant: false
learning_rate: 3e-3
logging_steps: 2
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
max_prompt_length: 512
max_completion_length: 8
max_steps: 4
num_generations: 4
output_dir: data/out
overwrite_output_dir: true
per_device_train_batch_size: 8
push_to_hub: true
reward_funcs: [odd, short]
reward_weights: [1.0, 0.1]
save_strategy: "steps"
save_steps: 2
warmup_ratio: 0.1
"""


@needs_shared("public/trl_recipes")
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_published_recipe_keeps_its_rate_group_and_batch(path, tmp_path):
    recipe, out = yaml.safe_load(path.read_text()), tmp_path / "spec.yaml"
    result = expspec("import", path, "--out", out, "--json")
    if "extends" in recipe:
        assert (result.code, "which is missing" in result.err, list(tmp_path.iterdir())) == (2, True, [])
        return
    assert result.code == 0, result.text
    spec = load(out).spec
    per_gpu = recipe.get("per_device_train_batch_size", 8) * recipe.get("gradient_accumulation_steps", 1)
    group = recipe.get("num_generations")
    gpus = recipe.get("num_processes") or math.lcm(per_gpu, group or 1) // per_gpu
    assert (spec.train.learning_rate, spec.grpo and spec.grpo.group_size) == (float(recipe["learning_rate"]), group)
    assert (spec.train.batch_size, spec.target.nodes * spec.target.devices_per_node) == (per_gpu * gpus, gpus)
    assert {key["key"].split(".")[0] for key in result.json["keys"] if key["field"] or key["reason"]} == recipe.keys()
    assert expspec("validate", out, "--offline", "--json").rules("fail") == {"source-pinned"}


@needs_shared("public/trl_recipes")
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("accelerate/*.yaml")), ids=lambda path: path.stem)
def test_a_published_accelerate_config(path, tmp_path):
    config, out = yaml.safe_load(path.read_text()), tmp_path / "spec.yaml"
    assert expspec("import", PUBLIC / "sft_openr1_distill7b.yaml", "--out", out, "--accelerate", path).code == 0
    sharing = config.get("parallelism_config", {}).get("parallelism_config_cp_size", 1)
    assert load(out).spec.train.batch_size == 2 * 8 * config["num_processes"] // sharing
    assert expspec("validate", out, "--offline", "--json").rules("fail") == {"source-pinned"}


def test_an_old_recipe_runs_and_verifies(project):
    project.rows("questions.jsonl", [{"problem": f"w{index}"} for index in range(16)])
    spec = project / "imported.yaml"
    assert expspec("import", project.write("recipe.yaml", OLD_RECIPE), "--out", spec, "--device", "cpu").code == 0
    assert expspec("pin", spec).code == 0
    assert train(spec).verified().json["updates"] == {"steps": 4, "applied": 4, "effective": 3}
