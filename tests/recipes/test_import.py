import json
from pathlib import Path

import pytest
import yaml

from expspec.spec.base import marker
from expspec.spec.fields import declared
from expspec.spec.loader import load
from support.cli import expspec
from support.recipes import imported, refusal, run, shaped, turns, write

pytestmark = pytest.mark.usefixtures("in_own_folder")

SFT = {"model_name_or_path": "org/model", "dataset_name": "org/set"}
GRPO = SFT | {"num_generations": 6, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
SWITCHES = ("bf16", "fp16", "use_peft", "use_cpu", "use_vllm", "completion_only_loss", "assistant_only_loss")
SECRET = "hf_" + "aB3" * 12


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_what_a_recipe_leaves_out_gets_trls_own_default(method):
    import trl

    from expspec.plan.arguments import lora_arguments, trainer_arguments
    from expspec.plan.batch import splits

    spec, _, _ = imported(SFT | {"use_peft": True}, "--method", method)
    ours = trainer_arguments(spec, splits(spec)[0])
    theirs = {"sft": trl.SFTConfig, "grpo": trl.GRPOConfig}[method](use_cpu=True)
    names = ["seed", "learning_rate", "num_train_epochs", "per_device_train_batch_size", "lr_scheduler_type", "bf16"]
    names += ["optim", "weight_decay", "max_grad_norm", "loss_type"] if method == "grpo" else ["max_length", "packing"]
    names += ["num_generations", "generation_batch_size", "max_completion_length", "beta"] * (method == "grpo")
    assert {name: ours[name] for name in names} == {name: getattr(theirs, name) for name in names}
    lora, model = lora_arguments(spec.lora), trl.ModelConfig()
    assert (lora["r"], lora["lora_alpha"], lora["lora_dropout"]) == (model.lora_r, model.lora_alpha, model.lora_dropout)


@pytest.mark.parametrize(
    ("more", "flags", "gpus", "batch", "prompts", "said"),
    [
        ({}, [], 3, 24, 4, "Assumed 3 GPUs"),
        ({}, ["--gpus", 24], 24, 192, 32, ""),
        ({"num_processes": 6}, [], 6, 48, 8, ""),
        ({"steps_per_generation": 6}, [], 1, 8, 4, "Assumed 1 GPU,"),
        ({"generation_batch_size": 96}, ["--gpus", 2], 2, 16, 16, ""),
        ({"steps_per_generation": 1}, [], 3, 24, 4, "keeps the global batch size"),
        ({}, ["--trl-version", "0.14.0"], 1, 48, 8, ""),
        ({"max_prompt_length": 9, "num_generations": 8}, [], 1, 8, 1, "64 sequences per update, not 8"),
    ],
)
def test_the_effective_batch_is_kept(more, flags, gpus, batch, prompts, said):
    spec, _, warnings = imported(GRPO | more, *flags)
    assert spec.target.nodes * spec.target.devices_per_node == gpus
    assert (spec.train.batch_size, spec.grpo.prompts_per_rollout, said in warnings) == (batch, prompts, True)
    assert not any(
        rule.endswith("-splits-evenly")
        for rule in expspec("validate", "spec.yaml", "--json", "--offline").rules("fail")
    )


def test_a_count_on_which_trl_would_not_start_is_refused():
    result = run(GRPO, "--gpus", 4)
    assert (result.code, Path("spec.yaml").exists()) == (1, False)
    assert "Pass `--gpus 3`" in result.findings("fail")[0]["fix"]


@pytest.mark.parametrize(
    ("more", "flags", "expected"),
    [
        ({}, [], (0, 1, "dapo", 0)),
        ({"vllm_device": "auto"}, [], (0.04, 0.9, "grpo", 0)),
        ({"beta": 0}, ["--trl-version", "0.17"], (0, 0.9, "bnpo", 50)),
        ({}, ["--trl-version", "0.18"], (0.04, 1, "bnpo", 0)),
    ],
)
def test_defaults_follow_the_recipes_release(more, flags, expected):
    grpo = imported(GRPO | more, *flags)[0].grpo
    assert (grpo.kl_beta, grpo.temperature, grpo.loss_type, grpo.top_k) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"distributed_type": "NO", "num_processes": 1}, ("ddp", 1, 1, 8)),
        ({"distributed_type": "FSDP", "num_processes": 16, "num_machines": 2}, ("fsdp2", 2, 8, 128)),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}, "num_processes": 4},
            ("zero3", 1, 4, 32),
        ),
        ({"deepspeed_config": {"deepspeed_config_file": "ds.json"}, "num_processes": 2}, ("zero2", 1, 2, 16)),
        ({"num_processes": 4, "parallelism_config": {"parallelism_config_cp_size": 2}}, ("ddp", 1, 2, 16)),
        ({"num_processes": 4, "parallelism_config": {"parallelism_config_sp_size": 2}}, ("ddp", 1, 4, 16)),
    ],
)
def test_an_accelerate_config_gives_the_layout(config, expected):
    write("ds.json", json.dumps({"zero_optimization": {"stage": 2}}))
    spec, _, _ = imported(SFT, "--accelerate", write("accelerate.yaml", config))
    assert (spec.target.strategy, spec.target.nodes, spec.target.devices_per_node, spec.train.batch_size) == expected


@pytest.mark.parametrize(
    ("more", "field", "value"),
    [
        ("max_seq_length: 2048", "sft.max_tokens", 2048),
        ("max_length: null", "sft.max_tokens", None),
        ("warmup_steps: 0.1", "train.warmup_ratio", 0.1),
        ("warmup_steps: 5\nwarmup_ratio: 0.1", "train.warmup_ratio", 0),
        ("lr_scheduler_type: constant\nwarmup_ratio: 0.1", "train.warmup_ratio", 0),
        ("learning_rate: 5e-7", "train.learning_rate", 5e-7),
        ("max_steps: 40\nnum_train_epochs: 2\nsave_steps: 0.25", "train.save_every", 10),
        ("save_strategy: no\nsave_steps: 5", "train.save_every", None),
        ("fp16: yes", "train.precision", "fp16-mixed"),
        ("bf16: false", "train.precision", "fp32"),
        ("gradient_checkpointing: no", "train.activation_checkpointing", False),
        ("completion_only_loss: false", "sft.loss_on", "all"),
        ("packing_strategy: ffd\nuse_liger: true", "trl.packing_strategy", "bfd"),
        ("model_init_kwargs: {torch_dtype: bfloat16, a: '1e3'}", "trl.model_init_kwargs", {"a": "1e3"}),
        (f"model_revision: 0{'1' * 39}", "model.revision", "0" + "1" * 39),
        ("evaluation_strategy: steps\ndataset_test_split: dev", "data.eval.split", "dev"),
        ("save_strategy: epoch", "train.save_every", "epoch"),
        ("test_split_size: 0.1", "data.holdout", 0.1),
        ("use_peft: true\nuse_dora: true", "lora.dora", True),
        ("lora_rank: 4", "lora.rank", 4),
        ("lr: 0.5", "train.learning_rate", 0.5),
        ("dataset_text_field: body", "data.train.columns", {"text": "body"}),
        ("lora: {r: 4, target_modules: [b, a]}", "lora.targets", ["a", "b"]),
        ("use_peft: true\nload_in_4bit: true\nuse_bnb_nested_quant: true", "lora.double_quantize", True),
        ("report_to: [comet_ml, tensorboard]", "logging.report_to", ["tensorboard"]),
    ],
)
def test_renamed_and_reshaped_keys(more, field, value):
    imported(yaml.safe_dump(SFT) + more)
    entries = load("spec.yaml").entries
    assert (entries["model"].value["revision"] if field == "model.revision" else entries[field].value) == value


def test_each_key_without_a_place_is_listed_with_its_reason():
    more = {"learning_rte": 1, "lora_r": 4, "optim": 7, "adam_beta1": "high", "output_dir": "x", "a\nb: c": 1}
    spec, reasons, warnings = imported(SFT | more)
    assert (reasons.keys(), spec.lora, spec.trl) == (more.keys(), None, {})
    assert "Did it mean `learning_rate`?" in warnings
    assert "`train.optimizer` must be" in reasons["optim"]
    assert "#   lora_r: `use_peft` is off." in Path("spec.yaml").read_text()


def test_inline_texts_move_to_pinned_files_unchanged():
    texts = {"system_prompt": "Think:  é \n\n# then {answer}\r\n", "chat_template": "{{ messages }}"}
    spec, _, _ = imported(GRPO | texts)
    assert [Path(source.path).read_bytes().decode() for source in (spec.prompt, spec.chat_template)] == [
        *texts.values()
    ]
    checked = expspec("validate", "spec.yaml", "--offline", "--json")
    assert {f["field"] for f in checked.findings("pass", "pin-holds")} == {"prompt", "chat_template"}


def test_rewards_keep_their_weights_and_what_is_absent_is_asked_for():
    names = ["think_format_reward", "pkg.scores.exact", "accuracy"]
    result = run(GRPO | {"reward_funcs": names, "reward_weights": [0.5, 1, 2], "dataset_name": "data/rows.jsonl"})
    rewards = [(reward.builtin or reward.function, reward.weight) for reward in load("spec.yaml").spec.grpo.rewards]
    assert rewards == [("think_format_reward", 0.5), ("pkg/scores.py:exact", 1), ("rewards.py:accuracy", 2)]
    assert result.json["to_do"][:3] == [
        "Supply data/rows.jsonl, or correct `data.train`.",
        "Supply pkg/scores.py, with `exact`.",
        "Supply rewards.py, with `accuracy`.",
    ]


@pytest.mark.parametrize(
    "more",
    [
        {
            "dataset_mixture": {
                "datasets": [{"id": "a/b", "config": "c", "weight": 0.5}, {"id": "a/d", "split": "train"}]
            }
        },
        {"dataset_mixer": {"a/b": 0.5, "a/d": 1.0}, "dataset_splits": ["train", "test"]},
    ],
)
def test_a_mixtures_weights_are_shares_of_rows(more):
    parts = imported({"model_name_or_path": "org/model"} | more)[0].data.train
    assert [(part.repo, part.fraction) for part in parts] == [("a/b", 0.5), ("a/d", 1)]


def test_a_parent_is_folded_in_and_an_absent_one_is_refused():
    child = {"extends": "base.yaml", "grpo": {"learning_rate": 2e-6}, "rewards": [{"name": "right", "weight": 2}]}
    result = run(child)
    assert (result.code, "extends base.yaml, which is missing" in result.err) == (2, True)
    write("base.yaml", SFT | {"learning_rate": 1, "grpo": {"learning_rate": 1, "num_generations": 4}})
    spec, reasons, _ = imported(child)
    assert (spec.train.learning_rate, spec.grpo.group_size, spec.grpo.rewards[0].weight) == (2e-6, 4, 2)
    assert "overrides it" in reasons["learning_rate"]


@pytest.mark.parametrize(
    "more",
    [
        {"hub_token": "short"},
        {"env": {"WANDB_API_KEY": "0123abcd" * 5}},
        {"system_prompt": f"Use {SECRET}."},
        {"run_name": SECRET},
        {SECRET: 1},
    ],
)
def test_no_secret_is_copied_or_shown(more):
    write("recipe.yaml", SFT | more)
    result = expspec("import", "recipe.yaml", "--out", "out/spec.yaml")
    everything = result.text + "".join(path.read_text() for path in Path("out").iterdir())
    assert (result.code, "contains a credential" in everything) == (0, True)
    assert not any(secret in everything for secret in (SECRET, "short", "0123abcd"))


@pytest.mark.parametrize("name", ["spec.yaml", "spec.template.jinja"])
def test_no_file_is_overwritten_and_none_is_left_behind(name):
    write(name, "mine")
    result = run(SFT | {"system_prompt": "a", "chat_template": "b"})
    assert (result.code, Path(name).read_text()) == (2, "mine")
    assert {path.name for path in Path().iterdir()} == {"recipe.yaml", name}


@pytest.mark.parametrize(
    ("recipe", "said"),
    [
        (SFT | {"beta": 0.1}, "such as DPO"),
        (SFT | {"stage": "dpo", "pref_beta": 0.1}, "asks for DPO"),
        (SFT | {"loss_type": ["sigmoid", "sft"]}, "such as DPO"),
        (SFT | {"desirable_weight": 1}, "asks for KTO"),
        (GRPO | {"num_ppo_epochs": 1}, "asks for PPO"),
        (GRPO | {"output_dir": "out/tiny-RLOO"}, "is for RLOO"),
        (SFT | {"output_dir": "Qwen2-Reward"}, "is for reward modelling"),
        (SFT | {"optim": "galore_adamw"}, "asks for GaLore"),
        (SFT | {"use_muon": True}, "asks for Muon"),
        (SFT | {"lr_scheduler_type": "reduce_lr_on_plateau"}, "the schedule"),
        (SFT | {"use_peft": True, "load_in_8bit": True}, "8 bits"),
        (SFT | {"batch_size": 4}, "TRL has no `batch_size`"),
        ({"dataset_name": "a/b"}, "names no model"),
        ({"model_name_or_path": "a/b"}, "names no data"),
        (SFT | {"learning_rate": "fast"}, "`learning_rate` must be a number"),
        (SFT | {"per_device_train_batch_size": 0}, "must be at least 1"),
        (SFT | {"sft": {}, "grpo": {}}, "both an `sft` and a `grpo`"),
        (GRPO | {"reward_funcs": ["a"], "reward_weights": [1, 2]}, "2 weights for 1 reward."),
        ("expspec: 1\n", "a spec already"),
        ("- a\n", "not a mapping"),
        ("a: [\n", "Not valid YAML"),
    ],
)
def test_what_cannot_be_imported(recipe, said):
    assert said in refusal(recipe)


def test_a_misleading_name_yields_to_the_method():
    assert imported(SFT | {"output_dir": "before-dpo"}, "--method", "sft")[0].method == "sft"
    assert imported(SFT | {"output_dir": "sft-before-dpo"})[0].method == "sft"


def test_a_recipe_for_ones_own_script_keeps_its_model_and_adapter():
    spec, _, _ = imported({"model_name": "org/model", "dataset_name": "org/set", "lora_r": 4})
    assert (spec.model.repo, spec.lora.rank) == ("org/model", 4)


def test_a_prompt_column_becomes_a_conversation_as_in_open_r1():
    system = "Box it: {{ x }} {# \r\n"
    spec, _, _ = imported(GRPO | {"dataset_prompt_column": "problem", "system_prompt": system})
    assert shaped(spec.data.train[0], problem="a") == {"prompt": turns(system, "a", first="system")}
    assert spec.prompt is None
    (source,) = imported(GRPO | {"system_prompt": "s"})[0].data.train
    assert shaped(source, prompt="a") == shaped(source, prompt=turns("a")) == {"prompt": turns("a")}


REWARDS = """
class Arguments:
    longest: int = field(default=100)
    penalty: float = -1.0

def exact_reward(completions, **_): ...
def get_length_reward(max_len, penalty): ...

def choose(args):
    REWARD_FUNCTIONS = {
        "right": exact_reward,
        "short": get_length_reward(max_len=args.longest, penalty=args.penalty),
        "code": wrap(partial(exact_reward, fast=True)),
    }
"""


def test_reward_names_are_looked_up_in_the_recipes_code():
    write("src/lib/scoring.py", REWARDS)
    spec, reasons, warnings = imported(GRPO | {"reward_funcs": ["right", "short", "code"], "penalty": -0.5})
    assert [(reward.function, reward.args) for reward in spec.grpo.rewards] == [
        ("src/lib/scoring.py:exact_reward", {}),
        ("src/lib/scoring.py:get_length_reward", {"max_len": 100, "penalty": -0.5}),
        ("rewards.py:code", {}),
    ]
    assert (reasons, "stands for `code`, so `rewards.py` is a placeholder. See src/lib/scoring.py:13" in warnings) == (
        {},
        True,
    )


ODD = [None, "", "a b", -1, 0.5, True, [], [1, None], [{"id": 1}], {}, {"a": [1]}]
KEYS = """
    model_name_or_path model_revision dataset_name datasets dataset_mixer dataset_splits dataset_mixture reward_funcs
    reward_weights chat_template_path deepspeed fsdp report_to save_steps save_strategy warmup_steps eval_strategy
    model_init_kwargs lora use_peft use_cpu use_vllm seed extends beta top_k generation_batch_size torch_dtype optim
"""


@pytest.mark.slow
@pytest.mark.parametrize("key", KEYS.split())
def test_any_value_gives_a_well_formed_spec_or_none(key):
    for value in ODD:
        Path("spec.yaml").unlink(missing_ok=True)
        result = run(GRPO | {key: value})
        assert Path("spec.yaml").exists() == (result.code == 0), result.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_no_name_that_a_field_claims_stops_an_import(method):
    names = {name for _, info in declared().values() for name in marker(info, "trl") or ()}
    for name in sorted(names - {"reward_weights", "generation_batch_size", *SFT}):
        Path("spec.yaml").unlink(missing_ok=True)
        spec, _, _ = imported(SFT | {name: True if name in SWITCHES else 2}, "--method", method)
        assert (spec.lora is not None) == (name == "use_peft")
