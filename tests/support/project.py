"""A folder with a tiny model, data, rewards and a spec."""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

from support.cli import expspec

WORDS = [f"w{index}" for index in range(56)]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} <|end|>{% endgeneration %}"
    "{% else %}{{ m.content }} <|end|>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {% endif %}"
)
REWARDS = """
def odd(completion_ids, scale=1.0, **kwargs):
    return [scale * sum(token % 2 for token in ids) / 8 for ids in completion_ids]


def short(completion_ids, **kwargs):
    return [-len(ids) / 8 for ids in completion_ids]


def constant(completions, value=1.0, **kwargs):
    return [value] * len(completions)


def sparse(completion_ids, **kwargs):
    return [float(ids[0] == 9) for ids in completion_ids]


def saturating(completion_ids, trainer_state, after=2, **kwargs):
    return odd(completion_ids) if trainer_state.global_step < after else [1.0] * len(completion_ids)
"""
_COMMON = {
    "expspec": 1,
    "model": {"path": "base"},
    "train": {"learning_rate": 3e-3, "steps": 4, "precision": "fp32", "activation_checkpointing": False},
    "target": {"device": "cpu"},
}
SPECS = {
    "grpo": _COMMON
    | {
        "name": "tiny-grpo",
        "method": "grpo",
        "data": {"train": {"path": "prompts.jsonl"}},
        "grpo": {
            "group_size": 8,
            "prompts_per_rollout": 2,
            "max_completion_tokens": 8,
            "rewards": [{"function": "rewards.py:odd"}],
        },
    },
    "sft": _COMMON | {"name": "tiny-sft", "method": "sft", "data": {"train": {"path": "pairs.jsonl"}}},
}


def make_model(folder):
    """A seeded two-layer Llama in bf16, with a vocabulary of 64 words."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    special = [f"<|{name}|>" for name in ("pad", "end", "unk", "user", "assistant", "system", "tool", "bos")]
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(special + WORDS)}, unk_token="<|unk|>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<|pad|>", eos_token="<|end|>", unk_token="<|unk|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 2048}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 7, "tie_word_embeddings": True}
    LlamaForCausalLM(LlamaConfig(**sizes, **heads, **tokens)).to(torch.bfloat16).save_pretrained(folder)


def prompts(count):
    return [{"prompt": [{"role": "user", "content": f"{WORDS[i % 56]} {WORDS[i // 56 % 56]}"}]} for i in range(count)]


def pairs(count):
    answers = (" ".join(WORDS[(i * 7 + k) % 56] for k in range(1 + i % 3)) for i in range(count))
    return [row | {"completion": [{"role": "assistant", "content": next(answers)}]} for row in prompts(count)]


@dataclass
class Project:
    folder: Path

    @classmethod
    def create(cls, folder, model):
        shutil.copytree(model, folder / "base")
        project = cls(folder)
        project.write("rewards.py", REWARDS)
        project.rows("prompts.jsonl", prompts(16))
        project.rows("pairs.jsonl", pairs(32))
        return project

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def rows(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def spec(self, method="grpo", changes=None, *, name="spec.yaml", pin=True):
        """Write and pin a spec. `changes` maps dotted paths to values; `...` removes a key."""
        content = copy.deepcopy(SPECS[method])
        for path, value in (changes or {}).items():
            *parents, key = path.split(".")
            node = content
            for parent in parents:
                node = node[int(parent)] if isinstance(node, list) else node.setdefault(parent, {})
            if value is ...:
                node.pop(key, None)
            else:
                node[key] = copy.deepcopy(value)
        path = self.write(name, yaml.safe_dump(content, sort_keys=False))
        if pin:
            result = expspec("pin", path)
            assert result.code == 0, result.text
        return path

    def validate(self, method="grpo", changes=None, *flags):
        return expspec("validate", self.spec(method, changes), "--json", *flags)
