import json
import subprocess
from pathlib import Path

import pytest

from expspec.recipes.shell import statements
from support.cli import expspec
from support.recipes import imported, refusal, shaped, turns, values, write

pytestmark = pytest.mark.usefixtures("in_own_folder")

SFT = "swift sft --model org/model --dataset org/set"
GRPO = "swift rlhf --rlhf_type grpo --model org/model --dataset org/set --per_device_train_batch_size 8"


def command(text, *flags):
    return imported(text, *flags, name="train.sh")


def test_what_the_command_leaves_out_gets_ms_swifts_defaults():
    spec, _, warnings = command(SFT)
    assert (spec.lora.rank, spec.lora.alpha, spec.lora.dropout, spec.lora.targets) == (8, 32, 0.05, ("all-linear",))
    fields = "train.learning_rate train.batch_size train.schedule train.weight_decay trl.adam_beta2 sft.max_tokens"
    assert values(*fields.split()) == [1e-4, 16, "cosine", 0.1, 0.95, None]
    assert ("Assumed 1 GPU" in warnings, "ModelScope id" in warnings) == (False, True)
    spec, _, _ = command(f"NPROC_PER_NODE=3 {SFT} --train_type full")
    assert (spec.lora, spec.train.learning_rate, spec.train.batch_size) == (None, 1e-5, 18)


@pytest.mark.parametrize("name", ["recipe.yaml", "recipe.json"])
def test_a_config_file_reads_as_its_command(name):
    recipe = {"model": "org/model", "dataset": ["org/set"], "lora_rank": 4, "ENV": {"NPROC_PER_NODE": 2}}
    from_file = imported(json.dumps(recipe), name=name)[0]
    from_command = command(f"NPROC_PER_NODE=2 {SFT} --lora_rank=4")[0]
    assert from_file.model_dump(exclude={"name", "description"}) == from_command.model_dump(
        exclude={"name", "description"}
    )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--target_modules q_proj v_proj --use_dora", {"lora.targets": ["q_proj", "v_proj"], "lora.dora": True}),
        ("--quant_method bnb --quant_bits 4", {"lora.quantize": "nf4", "lora.double_quantize": True}),
        ("--deepspeed zero3 --torch_dtype float16", {"target.strategy": "zero3", "train.precision": "fp16-mixed"}),
        ("--split_dataset_ratio 0.01 --save_steps 50", {"data.holdout": 0.01, "eval.every": 50}),
        (
            "--dataset 'hf::org/set:en#500'",
            {"data.train.subset": "en", "data.train.limit": 500, "data.train.shuffle": 42},
        ),
        (
            "--loss_scale all --max_length 99 --packing true",
            {"sft.loss_on": "all", "sft.max_tokens": 99, "sft.packing": True},
        ),
        ("--model org/Qwen2-VL-2B --freeze_aligner false", {"vision.tower": "frozen", "vision.projector": "trained"}),
    ],
)
def test_settings_are_kept(more, expected):
    command(f"{SFT} {more}")
    assert dict(zip(expected, values(*expected), strict=True)) == expected


def test_a_mirror_on_modelscope_is_not_taken_for_a_hub_repository():
    assert "fills the model's name" in command(f"{SFT} swift/self-cognition#500")[2]
    spec, _, _ = command(f"{SFT} --dataset AI-ModelScope/rows")
    assert (spec.data.train[0].repo, spec.data.train[0].path) == (None, "modelscope/AI-ModelScope/rows")


def test_the_format_of_a_file_at_hand_is_told_from_its_columns():
    write("a.jsonl", json.dumps({"Question": "a", "reply": "b"}))
    (source,) = command(f"""{SFT} --dataset a.jsonl --columns '{{"reply": "response"}}'""")[0].data.train
    assert shaped(source, Question="a", reply="b") == {"messages": turns("a", "b")}
    write("a.jsonl", json.dumps({"messages": turns("<image>", "b"), "images": ["a.png"]}))
    spec, _, _ = command(f"{SFT} --dataset a.jsonl")
    assert (spec.data.train[0].template, spec.vision.tower) == ({}, "frozen")


def test_grpo_keeps_its_group_sampling_and_dapo_settings():
    more = "--reward_funcs accuracy soft_overlong --reward_weights 1 0.5 --soft_cache_length 64 --dynamic_sample true"
    spec, _, warnings = command(f"NPROC_PER_NODE=2 {GRPO} {more} --train_type full --system 'a\\nb'")
    grpo = spec.grpo
    assert (grpo.group_size, grpo.prompts_per_rollout, spec.train.batch_size) == (8, 2, 16)
    assert (grpo.kl_beta, grpo.temperature, grpo.loss_type, grpo.top_k, grpo.top_p) == (0.04, 0.9, "grpo", 50, 0.9)
    assert (grpo.overlong.buffer_tokens, grpo.overlong.weight, grpo.dynamic_sampling.max_retries) == (64, 0.5, 3)
    assert ([reward.function for reward in grpo.rewards], "placeholder" in warnings) == (["rewards.py:accuracy"], True)
    assert Path(spec.prompt.path).read_text() == "a\nb"
    for row in ({"messages": turns("a", "b")}, {"messages": turns("a")}, {"problem": "a"}):
        assert shaped(spec.data.train[0], **row) == {"prompt": turns("a")}


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (SFT.replace("sft", "rlhf"), "trains by DPO"),
        (GRPO.replace("grpo", "kto"), "KTO"),
        (SFT.replace("sft", "pt"), "pre-training"),
        (SFT.replace("swift", "megatron"), "Megatron"),
        (f"{SFT} --sft_type lora", "ms-swift 2"),
        (f"{SFT} --tuner_type adalora", "the tuner `adalora`"),
        (f"{SFT} --use_galore true", "GaLore"),
        (f"{SFT} --task_type seq_cls", "other than language modelling"),
        (f"{SFT} --loss_scale hermes", "token weights"),
        (f"{GRPO} --reward_funcs a --advantage_estimator rloo", "other than GRPO's"),
        (f"{GRPO} --reward_funcs a --loss_type fipo", "the loss `fipo`"),
        (f"{SFT}\n{SFT}", "on lines 1 and 2"),
        ("python train.py", "has no `swift sft`"),
        (f"{SFT} --learning_rate $1", "`--learning_rate` comes from `$1`"),
        (f"{SFT} --seed 1 $EXTRA", "comes from `$EXTRA`"),
        (f"for r in 4 8; do {SFT} --lora_rank $r; done", "comes from `$r`"),
        (f"r=4\nif [ -n x ]; then r=8; fi\n{SFT} --lora_rank $r", "comes from `$r`"),
        (f"{SFT} \\\n  # --seed 1 \\\n  --tuner_type full", "cut off"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(script, said):
    assert said in refusal(script, name="train.sh")


def test_a_script_is_never_run_and_its_secrets_stay_in_it():
    secret = "0123abcd" * 5
    write("train.sh", f"export WANDB_API_KEY={secret}\n{SFT} --hub_token {secret} --output_dir $(touch ran) | tee log")
    result = expspec("import", "train.sh", "--out", "spec.yaml")
    assert (result.code, secret in result.text + Path("spec.yaml").read_text()) == (0, False)
    assert {path.name for path in Path().iterdir()} == {"train.sh", "spec.yaml"}


SCRIPT = r"""
set -e  # it's a comment
export a=1 b="two words"; n=$((a * 8 / 2))
cat > /dev/null <<EOF
it's not a command
EOF
more=(--x "$b"
  # a comment
  --y '$b')
more+=(--z)
V=1 \
show $b "$b" a#b 'q'"r"\ s "${unset:-${a}x}" "\$\"\n" --n=$n $(expr 16 / $n \* 3) \
   "${more[@]}" '{"k": "v"}' "$@" 2>&1 >> /dev/stdout < /dev/null
"""


def test_words_are_split_and_expanded_as_bash_does():
    printed = subprocess.run(
        ["bash", "-c", "show() { printf '%s\\0' \"$@\"; }" + SCRIPT], capture_output=True, text=True, check=True
    )
    last = list(statements(SCRIPT))[-1]
    assert ([word.text for word in last.words[1:]], last.variables["V"]) == (printed.stdout.split("\0")[:-1], "1")


ODD = ["a b", -1, True, [1, None], [{"path": 1}], {"a": [1]}]
BASES = {
    "dataset dataset_dir eval_dataset finetuning_type lora_rank lora_target template val_size adapter_name_or_path "
    "max_samples add_tokens": {"model_name_or_path": "a/b", "stage": "sft", "dataset": "a/b", "dataset_dir": "ONLINE"},
    "datasets test_datasets adapter special_tokens plugins batch_size chat_template chat_template_jinja trl bf16": {
        "base_model": "a/b",
        "learning_rate": 1e-4,
        "datasets": [{"path": "a/b", "type": "chat_template"}],
    },
    "model dataset columns system ENV reward_funcs reward_weights attn_impl deepspeed adapters soft_cache_length": {
        "model": "a/b",
        "dataset": "a/b",
        "rlhf_type": "grpo",
        "reward_funcs": ["a", "soft_overlong"],
    },
}


@pytest.mark.parametrize("keys", BASES, ids=lambda keys: keys[:8])
def test_any_value_gives_a_well_formed_spec_or_none(keys):
    for key in keys.split():
        for value in ODD:
            for file in Path().glob("spec.*"):
                file.unlink()
            result = expspec("import", write("recipe.yaml", BASES[keys] | {key: value}), "--out", "spec.yaml", "--json")
            assert Path("spec.yaml").exists() == (result.code == 0), (key, value, result.text)
