"""`expspec smoke` on an 8B config, beside `expspec run` of four SFT steps on a model of 20,000 parameters.

    python benchmarks/smoke.py [--repeat 1]

The config has the sizes of Qwen3-8B, and the tokenizer is a made-up BPE of the same 151,669 tokens. Every command gets
an empty cache. Memory is the peak over all of a command's processes together, with shared pages counted once. Exits
with 1 if a smoke test takes three times the run's CPU time, or 4 GB.
"""

import argparse
import compileall
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml
from startup import make_spec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import expspec

EXPSPEC = [sys.executable, "-m", "expspec"]
TOKENS = 151_669
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "vocab_size": 151_936,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "eos_token_id": TOKENS - 1,
    "pad_token_id": TOKENS - 3,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {
    "expspec": 1,
    "name": "8b",
    "model": {"path": "8b"},
    "train": {"learning_rate": 1e-5, "steps": 1000, "batch_size": 64},
    "target": {"device": "H100", "devices_per_node": 8, "strategy": "fsdp2"},
}
GRPO = {"group_size": 8, "max_completion_tokens": 1024, "rewards": [{"function": "rewards.py:odd"}]}
SPECS = {
    "smoke, 8B, full SFT": {"method": "sft", "data": {"train": {"path": "pairs.jsonl"}}},
    "smoke, 8B, LoRA GRPO": {"method": "grpo", "data": {"train": {"path": "prompts.jsonl"}}, "lora": {}, "grpo": GRPO},
}
TINY = {
    "expspec": 1,
    "name": "tiny",
    "method": "sft",
    "model": {"path": "base"},
    "target": {"device": "cpu"},
    "data": {"train": {"path": "pairs.jsonl"}},
    "train": {"learning_rate": 3e-3, "steps": 4, "precision": "fp32", "activation_checkpointing": False},
}


def write_8b(folder):
    letters, special = sorted(pre_tokenizers.ByteLevel.alphabet()), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pairs = list(itertools.product(letters, letters))
    triples = ((first + second, third) for first, second in pairs for third in letters)
    merges = list(itertools.islice(itertools.chain(pairs, triples), TOKENS - len(letters) - len(special)))
    vocabulary = {token: number for number, token in enumerate([*letters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "pad_token": special[0], "eos_token": special[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "config.json").write_text(json.dumps(CONFIG))


def cost_of(words, folder):
    """CPU seconds, seconds on the clock, and GB."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        start, peak, environment = time.perf_counter(), 0, os.environ | {"EXPSPEC_CACHE": cache, "OMP_NUM_THREADS": "1"}
        process = psutil.Popen([*EXPSPEC, *words], cwd=folder, env=environment, stdout=output, stderr=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, memory_of(process))
            time.sleep(0.5)
        output.seek(0)
        assert ended[1] == 0, output.read()
    usage = ended[2]
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start, max(peak, usage.ru_maxrss * 1024) / 1e9


def memory_of(process):
    try:
        return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
    except psutil.Error:  # one has just ended
        return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=1)
    repeat = parser.parse_args().repeat
    with tempfile.TemporaryDirectory() as scratch:
        folder, costs = make_spec(Path(scratch)).parent, {}
        compileall.compile_dir(Path(expspec.__file__).parent, quiet=2)  # a job never writes bytecode
        write_8b(folder / "8b")
        for name, content in {"run, tiny SFT": TINY, **{name: COMMON | own for name, own in SPECS.items()}}.items():
            (folder / "spec.yaml").write_text(yaml.safe_dump(content))
            subprocess.run([*EXPSPEC, "pin", "spec.yaml"], cwd=folder, check=True, capture_output=True)
            costs[name] = min(cost_of([name.partition(",")[0], "spec.yaml"], folder) for _ in range(repeat))
    base_cpu, base_wall, _ = costs["run, tiny SFT"]
    print(f"{'':22}{'CPU s':>8}{'ratio':>7}{'clock s':>9}{'ratio':>7}{'GB':>6}")
    for name, (cpu, wall, gb) in costs.items():
        print(f"{name:22}{cpu:8.1f}{cpu / base_cpu:7.2f}{wall:9.1f}{wall / base_wall:7.2f}{gb:6.2f}")
    return any(cpu >= 3 * base_cpu or gb >= 4 for cpu, _, gb in costs.values())


if __name__ == "__main__":
    sys.exit(main())
