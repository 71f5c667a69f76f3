from pathlib import Path

import pytest

from support.recipes import imported, refusal, run, shaped, values

pytestmark = pytest.mark.usefixtures("in_own_folder")

CHATS = {"path": "org/chats", "type": "chat_template"}
RECIPE = {"base_model": "org/model", "learning_rate": 2e-4, "datasets": [CHATS], "adapter": None, "lora_r": None}
LORA = {"adapter": "lora", "lora_r": 32, "lora_alpha": 16, "lora_target_linear": True}


def test_what_the_recipe_leaves_out_gets_axolotls_defaults():
    spec, _, warnings = imported(RECIPE)
    fields = "batch_size epochs schedule warmup_ratio precision activation_checkpointing save_every"
    assert values(*(f"train.{name}" for name in fields.split())) == [1, 1, "cosine", 0.03, "bf16-mixed", False, "epoch"]
    assert (spec.lora, spec.sft.max_tokens, spec.sft.loss_on) == (None, 512, "assistant")
    assert "leaves out rows that are longer" in warnings


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (LORA, {"lora.rank": 32, "lora.alpha": 16, "lora.dropout": 0, "lora.targets": ["all-linear"]}),
        (LORA | {"adapter": "qlora", "load_in_4bit": True}, {"lora.quantize": "nf4", "lora.double_quantize": True}),
        ({"micro_batch_size": 2, "batch_size": 6}, {"train.batch_size": 24, "target.micro_batch_size": 2}),
        ({"gradient_accumulation_steps": 3, "context_parallel_size": 2}, {"train.batch_size": 6}),
        (
            {"cosine_min_lr_ratio": 0.1},
            {"train.schedule": "cosine_with_min_lr", "trl.lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
        ),
        (
            {"fp16": True, "bf16": "auto", "optimizer": "adamw_torch_8bit"},
            {"train.precision": "fp16-mixed", "train.optimizer": "adamw_8bit"},
        ),
        ({"val_set_size": 200, "evals_per_epoch": 4}, {"data.holdout": 200, "eval.every": "epoch"}),
        ({"test_datasets": [CHATS], "train_on_inputs": True}, {"data.eval.split": "test", "sft.loss_on": "all"}),
        (
            {"fsdp_config": {"offload_params": False}, "use_mlflow": True},
            {"target.strategy": "fsdp2", "logging.report_to": ["mlflow"]},
        ),
        ({"tokens": ["<a>"], "special_tokens": {"eos_token": "<a>"}}, {"tokens.add": ["<a>"], "trl.eos_token": "<a>"}),
        (
            {"datasets": [CHATS | {"split": "train[:20%]", "name": "en", "field_messages": "chat"}]},
            {
                "data.train.split": "train[:20%]",
                "data.train.subset": "en",
                "data.train.columns": {"conversations": "chat"},
            },
        ),
    ],
)
def test_settings_are_kept(more, expected):
    imported(RECIPE | more, "--gpus", 4)
    assert dict(zip(expected, values(*expected), strict=True)) == expected


def test_instruction_rows_become_the_plain_text_that_axolotl_makes():
    own = {"field_instruction": "q", "format": "{{x}} {instruction}|{input}>", "system_prompt": "Be {brief}. "}
    spec, _, _ = imported(RECIPE | {"datasets": [{"path": "a/b", "type": "alpaca"}, {"path": "a/c", "type": own}]})
    alpaca, custom = spec.data.train
    with_input, without = (shaped(alpaca, instruction="a", input=text, output="c") for text in ("b", ""))
    assert with_input["prompt"].endswith("request.\n\n### Instruction:\na\n\n### Input:\nb\n\n### Response:\n")
    assert without["prompt"].endswith("request.\n\n### Instruction:\na\n\n### Response:\n")
    assert shaped(custom, q="a", input="b", output="c") == {"prompt": "Be {brief}. {x} a|b>", "completion": "c"}
    assert (shaped(custom, q="a", system="S ", output="c")["prompt"], spec.sft.loss_on) == ("S a ", "completion")


def test_chatml_is_written_out_with_its_assistant_turns_marked():
    from transformers.utils.chat_template_utils import render_jinja_template

    template = Path(imported(RECIPE | {"chat_template": "chatml"})[0].chat_template.path).read_text()
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (text,), (((start, end),),) = render_jinja_template(
        [chat], chat_template=template, return_assistant_tokens_mask=True
    )
    assert text == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    assert text[start:end] == "b<|im_end|>"


def test_grpo_keeps_its_group_and_rewards_and_asks_for_its_transform():
    trl = {"num_generations": 4, "beta": 0.001, "reward_funcs": ["lib.right", "org/judge"], "reward_weights": [2, 1]}
    recipe = RECIPE | {
        "rl": "grpo",
        "trl": trl,
        "micro_batch_size": 8,
        "datasets": [{"path": "a/b", "type": "lib.shape"}],
    }
    assert "Supply rows.py, with `shape`." in run(recipe).json["to_do"]
    grpo = imported(recipe)[0].grpo
    assert (grpo.group_size, grpo.prompts_per_rollout, grpo.kl_beta) == (4, 2, 0.001)
    assert (grpo.rewards[0].function, grpo.rewards[0].weight, grpo.rewards[1].model.repo) == (
        "lib.py:right",
        2,
        "org/judge",
    )


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"rl": "dpo"}, "DPO"),
        ({"rl": "simpo"}, "SimPO"),
        ({"reward_model": True}, "reward modelling"),
        ({"optimizer": "galore_adamw"}, "GaLore"),
        ({"lr_scheduler": "one_cycle"}, "the schedule `one_cycle`"),
        ({"unfrozen_parameters": ["lm_head"]}, "only some parameters"),
        ({"plugins": ["axolotl.integrations.spectrum.SpectrumPlugin"]}, "SpectrumPlugin"),
        (LORA | {"load_in_8bit": True}, "8 bits"),
        ({"adapter": "lora"}, "names no `lora_r`"),
        ({"learning_rate": None}, "names no learning rate"),
        ({"datasets": [CHATS | {"type": "input_output"}]}, "the dataset type `input_output`"),
        ({"datasets": [CHATS | {"roles_to_train": ["user"]}]}, "some roles"),
        ({"datasets": [CHATS, CHATS | {"type": "alpaca"}]}, "several formats"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(more, said):
    assert said in refusal(RECIPE | more)
