import json
from pathlib import Path

import pytest

from support.cli import expspec
from support.recipes import imported, refusal, run, shaped, turns, values, write
from support.runs import train

RECIPE = {"model_name_or_path": "org/Qwen-tiny", "stage": "sft", "dataset": "pairs"}
INFO = {
    "pairs": {"file_name": "pairs.json"},
    "named": {
        "hf_hub_url": "org/named",
        "subset": "en",
        "columns": {"prompt": "q", "response": "the answer", "system": "s"},
    },
    "chats": {"hf_hub_url": "org/chats", "formatting": "sharegpt", "columns": {"messages": "turns"}, "num_samples": 50},
    "past": {"file_name": "past.json", "columns": {"prompt": "q", "response": "output", "history": "before"}},
    "photos": {"file_name": "photos.json", "formatting": "sharegpt", "columns": {"images": "shots"}},
    "ranked": {"file_name": "ranked.json", "ranking": True},
    "bots": {"file_name": "bots.json", "formatting": "sharegpt", "tags": {"assistant_tag": "bot"}},
    "script": {"script_url": "script"},
}


@pytest.fixture(autouse=True)
def _dataset_info(in_own_folder):
    write("data/dataset_info.json", json.dumps(INFO))


def test_what_the_recipe_leaves_out_gets_llama_factorys_defaults():
    spec, _, _ = imported(RECIPE)
    assert (spec.lora.rank, spec.lora.alpha, spec.lora.dropout, spec.lora.targets) == (8, 16, 0, ("all-linear",))
    fields = "train.learning_rate train.batch_size train.epochs train.precision sft.max_tokens sft.loss_on seed"
    assert values(*fields.split()) == [5e-5, 8, 3, "fp32", 2048, "completion", 42]
    assert (spec.data.train[0].path, spec.vision) == ("data/pairs.json", None)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"lora_rank": 32, "lora_target": "v_proj, q_proj"}, {"lora.alpha": 64, "lora.targets": ["q_proj", "v_proj"]}),
        (
            {"quantization_bit": 4, "use_dora": True},
            {"lora.quantize": "nf4", "lora.double_quantize": True, "lora.dora": True},
        ),
        (
            {"additional_target": "lm_head", "add_tokens": "<a>,<b>"},
            {"lora.train_fully": ["lm_head"], "tokens.add": ["<a>", "<b>"]},
        ),
        ({"max_length": 99, "cutoff_len": 512, "neat_packing": True}, {"sft.max_tokens": 512, "sft.packing": True}),
        ({"pure_bf16": True, "train_on_prompt": True}, {"train.precision": "bf16", "sft.loss_on": "all"}),
        ({"val_size": 0.1, "eval_strategy": "steps", "eval_steps": 7}, {"data.holdout": 0.1, "eval.every": 7}),
        ({"eval_dataset": "named", "max_samples": 9}, {"data.eval.split": "train", "data.train.limit": 9}),
        ({"deepspeed": "examples/deepspeed/ds_z3_config.json"}, {"target.strategy": "zero3"}),
        ({"dataset": "photos"}, {"vision.tower": "frozen", "data.train.columns": {"images": "shots"}}),
        (
            {"dataset": "past"},
            {"sft.loss_on": "assistant", "data.train.columns": {"instruction": "q", "history": "before"}},
        ),
    ],
)
def test_settings_are_kept(more, expected):
    imported(RECIPE | more)
    assert dict(zip(expected, values(*expected), strict=True)) == expected


def test_full_training_stays_full():
    assert imported(RECIPE | {"finetuning_type": "full", "lora_rank": 8})[0].lora is None


def test_rows_become_the_conversations_that_llama_factory_makes():
    (pairs,) = imported(RECIPE)[0].data.train
    expected = {"prompt": turns("a\nb"), "completion": turns("c", first="assistant")}
    assert shaped(pairs, instruction="a", input="b", output="c", text="unused") == expected
    assert shaped(pairs, instruction="a", output="c")["prompt"] == turns("a")
    spec, _, _ = imported(RECIPE | {"dataset": "named, chats", "max_samples": 80})
    named, chats = spec.data.train
    assert shaped(named, q="a", s="s", **{"the answer": 7}) == {"messages": turns("s", "a", "7", first="system")}
    assert shaped(named, q="a", s="", **{"the answer": "c"}) == {"messages": turns("a", "c")}
    assert (named.subset, named.limit, chats.columns, chats.limit) == ("en", 80, {"conversations": "turns"}, 50)
    assert (chats.shuffle, spec.sft.loss_on) == (42, "assistant")


def test_a_template_of_another_family_must_be_supplied():
    spec, _, warnings = imported(RECIPE | {"template": "qwen3_nothink"})
    assert (spec.chat_template, "the model's own chat template" in warnings) == (None, True)
    Path("spec.yaml").unlink()
    assert (
        "Supply spec.template.jinja, or correct `chat_template`." in run(RECIPE | {"template": "vicuna"}).json["to_do"]
    )


def test_a_continued_adapter_keeps_its_own_settings():
    write("saves/adapter_config.json", json.dumps({"r": 4, "lora_alpha": 2, "target_modules": ["q_proj"]}))
    lora = imported(RECIPE | {"adapter_name_or_path": "saves", "lora_rank": 64})[0].lora
    assert (lora.start_from.path, lora.rank, lora.alpha, lora.targets) == ("saves", 4, 2, ("q_proj",))


@pytest.mark.parametrize(
    ("more", "said"),
    [
        *(({"stage": stage}, said) for stage, said in [("dpo", "DPO"), ("kto", "KTO"), ("ppo", "PPO"), ("x", "`x`")]),
        ({"stage": "rm"}, "reward modelling"),
        ({"stage": "pt"}, "pre-training"),
        ({"use_galore": True, "loraplus_lr_ratio": 16}, "GaLore, which expspec does not support. `loraplus_lr_ratio`"),
        ({"finetuning_type": "freeze"}, "only some layers"),
        ({"quantization_bit": 8}, "8 bits"),
        ({"mix_strategy": "interleave_over"}, "interleaving"),
        ({"adapter_name_or_path": "a,b"}, "merging adapters"),
        ({"do_predict": True}, "does not train"),
        ({"dataset": "ranked"}, "preferences"),
        ({"dataset": "bots"}, "neither ShareGPT's"),
        ({"dataset": "script"}, "from a script"),
        ({"dataset": "pair"}, "does not define `pair`"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(more, said):
    assert said in refusal(RECIPE | more)


def test_the_method_flag_does_not_overrule_the_recipe():
    assert "DPO" in refusal(RECIPE | {"stage": "dpo"}, "--method", "sft")
    assert "`--method` says grpo" in refusal(RECIPE, "--method", "grpo")


def test_dataset_info_is_needed():
    result = run(RECIPE | {"dataset_dir": "elsewhere"})
    assert (result.code, "elsewhere/dataset_info.json, which is missing" in result.err) == (2, True)


def test_a_launch_script_adds_its_overrides_and_its_gpus():
    write("base.yaml", RECIPE | {"learning_rate": 1})
    imported("CUDA_VISIBLE_DEVICES=0,1,2 llamafactory-cli train base.yaml learning_rate=2e-4", name="go.sh")
    assert values("train.learning_rate", "train.batch_size") == [2e-4, 24]


def test_a_recipe_trains_its_adapter(project):
    rows = [{"instruction": f"w{n}", "input": "w20" * (n % 2), "output": "w30 w31"} for n in range(8)]
    write("data/pairs.json", json.dumps(rows))
    recipe = RECIPE | {"model_name_or_path": str(project / "base"), "max_steps": 2, "per_device_train_batch_size": 4}
    spec = project / "imported.yaml"
    assert expspec("import", write("recipe.yaml", recipe), "--out", spec, "--device", "cpu").code == 0
    assert expspec("pin", spec).code == 0
    finished = train(spec)
    assert finished.verified().json["updates"]["effective"] == 2
    assert json.loads((finished.folder / "model/adapter_config.json").read_text())["r"] == 8
