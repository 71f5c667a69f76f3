"""The rendering without torch gives what transformers' tokenizers and TRL's trainer give."""

import contextlib
import importlib.util
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import disable_progress_bars
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl.chat_template_utils import get_training_chat_template

from expspec.plan.rendering import pipelines, trl_templates
from expspec.plan.rendering.tokenizer import load_tokenizer
from expspec.plan.rendering.trl_templates import templates_folder
from expspec.runtime.dataset.columns import as_dataset
from support.cli import ROOT, expspec
from support.project import Project

TEXTS = [
    "In 2024, it's 1234 km.\n\n  Café Cafe\u0301 हिन्दी 🙂",
    " <s>a b</s> c<extra>d  e",
    "the then\tthere <|endoftext|>",
    "",
]
CHATS = [
    [("user", "What is 12 + 30?"), ("assistant", "It is 42.")],
    [("user", "Name a café."), ("assistant", "The Café 🙂"), ("user", "Another?"), ("assistant", "There is none.")],
]
SETTINGS = [("pairs", "auto"), ("pairs", "assistant"), ("pairs", "all"), ("chats", "assistant"), ("chats", "auto")]
QUICK = ("qwen3", "qwen3_6_v2", "gptoss", "gemma")
SHIPPED = sorted(file.stem for file in templates_folder().glob("*.jinja") if not file.stem.endswith("_training"))
FOR_IMAGES = ("idefics", "llava", "smolvlm")


def trained_bpe(byte_level):
    """Its file splits digits and adds BOS. Most classes of transformers replace the first of these steps."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=not byte_level))
    split = pre_tokenizers.ByteLevel(add_prefix_space=False) if byte_level else pre_tokenizers.Metaspace()
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel() if byte_level else decoders.Metaspace()
    fallback = [] if byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator([*TEXTS, "\n\n", "a\n\n\n"] * 3, trainers.BpeTrainer(vocab_size=330, **options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), split])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    content = json.loads(tokenizer.to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {token: len(vocabulary) + number for number, token in enumerate(fallback)}
    return json.dumps(content)


@pytest.mark.parametrize(
    ("model_type", "settings", "byte_level"),
    [
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "add_bos_token": False}, True),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}, True),
        ("gpt2", {"add_prefix_space": True}, True),
        ("gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer", "additional_special_tokens": ["<extra>"]}, True),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None}, True),
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}, True),
        ("qwen3_5_text", {"tokenizer_class": "Qwen3_5Tokenizer"}, True),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast"}, True),
        ("llama", {"tokenizer_class": "LlamaTokenizer"}, False),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}, False),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, False),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}, False),
        ("phi3", {"tokenizer_class": "LlamaTokenizer", "split_special_tokens": True}, False),
        ("gemma2", {"added_tokens_decoder": {"999": {"content": "<extra>", "rstrip": True}}}, False),
    ],
)
def test_each_tokenizer_class_gives_the_ids_of_transformers(tmp_path, model_type, settings, byte_level):
    (tmp_path / "tokenizer.json").write_text(trained_bpe(byte_level))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = load_tokenizer(tmp_path, ((), ())), AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.backend.encode(text).ids for text in TEXTS] == theirs(TEXTS)["input_ids"]
    assert ours.special == theirs.special_tokens_map


def test_the_table_of_classes_is_that_of_the_installed_transformers():
    found = importlib.util.spec_from_file_location("tool", ROOT / "tools/tokenizer_table.py")
    tool = importlib.util.module_from_spec(found)
    found.loader.exec_module(tool)
    assert tool.table() == pipelines._table()


def test_every_template_that_trl_swaps_is_swapped_for_the_same_copy():
    files = [templates_folder() / f"{name}.jinja" for name in SHIPPED]
    ours, theirs = {}, {}
    for file in files:
        text = file.read_text()
        copy = trl_templates._marked_copies().get(text.removesuffix("\n"))
        ours[file.stem], theirs[file.stem] = copy and copy.read_text(), None
        with contextlib.suppress(ValueError):
            model = SimpleNamespace(chat_template=text)
            theirs[file.stem] = get_training_chat_template(model, require_prefix_preservation=False)
    assert [name for name in SHIPPED if ours[name] != theirs[name]] == [] and any(ours.values())


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A project whose model has a byte-level tokenizer, which can encode any template's text."""
    disable_progress_bars()
    folder = tmp_path_factory.mktemp("bytes")
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(trained_bpe(True)), **special)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with torch.random.fork_rng():
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    project = Project.create(folder / "project", folder / "model")
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
    rows = {
        "pairs": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats],
        "chats": [{"messages": chat} for chat in chats],
    }
    for name in rows:
        project.rows(f"{name}.jsonl", rows[name])
        project.spec("sft", {"data.train.path": f"{name}.jsonl", "sft.max_tokens": 4096}, name=f"{name}.yaml")
    return project, model, tokenizer, rows


def trainer_batch(stack, rows, loss_on):
    """The ids and mask of each row in the real trainer's batch. None if TRL refuses the setting."""
    project, model, tokenizer, _ = stack
    masks = {
        "assistant_only_loss": loss_on == "assistant",
        "completion_only_loss": None if loss_on == "auto" else False,
    }
    config = trl.SFTConfig(project / "out", use_cpu=True, bf16=False, report_to=[], max_length=4096, **masks)
    try:
        trainer = trl.SFTTrainer(type(model)(model.config), config, None, as_dataset(rows), None, tokenizer)
    except ValueError as error:
        assert "not training-compatible" in str(error)
        return None
    batch = trainer.data_collator(list(trainer.train_dataset))
    each = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
    return [(ids[real].tolist(), (labels[real] != -100).tolist()) for ids, labels, real in each]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in SHIPPED if not n.startswith(FOR_IMAGES)],
)
def test_under_each_template_of_trl_preview_is_the_trainers_batch_and_warnings_are_true(stack, name):
    project, _, tokenizer, rows = stack
    template = shutil.copy(templates_folder() / f"{name}.jinja", project / "chat.jinja")
    tokenizer.chat_template = template.read_text()
    for data, loss_on in SETTINGS:
        flags = ["--set", f"chat_template.path={template}", "--set", f"sft.loss_on={loss_on}", "--json"]
        result = expspec("preview", project / f"{data}.yaml", *flags)
        expected = trainer_batch(stack, rows[data], loss_on)
        if expected is None:
            assert result.rules("fail") == {"tokens-supervised"}
            continue
        assert result.code == 0, result.findings("fail")
        assert [(row["input_ids"], row["supervised"]) for row in result.json["rows"]] == expected
        assert [row["text"] for row in result.json["rows"]] == [tokenizer.decode(ids) for ids, _ in expected]
        chats = [row["messages"] for row in rows["chats"]]
        prompts = (tokenizer.apply_chat_template(c[:-1], tokenize=False, add_generation_prompt=True) for c in chats)
        is_prefix = all(tokenizer.decode(ids).startswith(p) for p, (ids, _) in zip(prompts, expected, strict=True))
        assert result.rules("warn") <= {"generation-prompt-matches"}
        if loss_on != "assistant":  # there the prompt is that of TRL's copy of the template
            assert bool(result.rules("warn")) == (not is_prefix)
        elif result.rules("warn"):
            assert not is_prefix
