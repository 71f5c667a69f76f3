"""A whole `expspec run` beside a plain TRL script, on many conversations and a tiny model.

    python benchmarks/data.py [--megabytes 120]

Each is launched twice from an empty cache, and takes four steps, so the cost is that of the data. Memory is the peak of
the largest process; the heap is its anonymous memory, which leaves out the mapped Arrow files. expspec is also run on
a tenth of the rows. Exits with 1 if a ratio is above the bound that is printed beside it.
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from startup import make_spec

SPEC = """
expspec: 1
name: data
method: sft
model: {path: base}
data: {train: {path: %s}}
train: {learning_rate: 1e-3, steps: 4, batch_size: 8, precision: fp32, activation_checkpointing: false}
sft: {max_tokens: 1024}
target: {device: cpu}
"""
SCRIPT = """
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

dataset = load_dataset("json", data_files="whole.jsonl", split="train")
config = SFTConfig("out", max_steps=4, learning_rate=1e-3, bf16=False, use_cpu=True, gradient_checkpointing=False)
trainer = SFTTrainer("base", config, train_dataset=dataset)
trainer.train()
trainer.save_model()
"""


class Cost(NamedTuple):
    cpu: float
    megabytes: float
    heap: float

    def __str__(self):
        return f"{self.cpu:7.1f} s CPU {self.megabytes:6.0f} MB, of which heap {self.heap:5.0f} MB"


def write_conversations(path, megabytes):
    pick, words = random.Random(0), [f"w{n}" for n in range(56)]
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            roles = ["user", "assistant"] * pick.randint(1, 3)
            turns = [
                {"role": role, "content": " ".join(pick.choices(words, k=pick.randint(40, 260)))} for role in roles
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def cost_of(name, *command):
    with tempfile.TemporaryFile("w+") as output:
        process, heap = subprocess.Popen([sys.executable, *command], stdout=output, stderr=output), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                root = psutil.Process(process.pid)
                for each in (root, *root.children(recursive=True)):
                    heap = max(
                        heap, int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())[1])
                    )
            time.sleep(0.5)
        output.seek(0)
        assert ended[1] == 0, output.read()[-3000:]
    cost = Cost(ended[2].ru_utime + ended[2].ru_stime, ended[2].ru_maxrss * 1024 / 1e6, heap * 1024 / 1e6)
    print(f"{name:26}{cost}", flush=True)
    return cost


def launches(name):
    run = ["-m", "expspec", "run", f"{name}.yaml", "--run-dir"]
    return [cost_of(f"expspec, {name}, launch {n}", *run, f"{name}-{n}") for n in "12"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=120)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(make_spec(Path(folder)).parent):
        os.environ.update(EXPSPEC_CACHE=f"{folder}/cache", HF_HOME=f"{folder}/hf", HF_HUB_DISABLE_TELEMETRY="1")
        for name, size in (("tenth", megabytes / 10), ("whole", megabytes)):
            write_conversations(Path(f"{name}.jsonl"), size)
            Path(f"{name}.yaml").write_text(SPEC % f"{name}.jsonl")
            subprocess.run([sys.executable, "-m", "expspec", "pin", f"{name}.yaml"], check=True, capture_output=True)
        ours, tenth = launches("whole"), launches("tenth")
        script = [cost_of(f"script, launch {n}", "-c", SCRIPT) for n in "12"]
    ratios = {
        "CPU time": (ours[0].cpu / script[0].cpu, 1.2),
        "memory": (ours[0].megabytes / script[0].megabytes, 1.1),
        "CPU time of a second launch": (ours[1].cpu / script[1].cpu, 1.5),
        "CPU time at ten times the rows, above a second launch's": (
            (ours[0].cpu - ours[1].cpu) / (tenth[0].cpu - tenth[1].cpu),
            12,
        ),
        "heap at ten times the rows": (ours[0].heap / tenth[0].heap, 1.2),
    }
    for name, (ratio, bound) in ratios.items():
        print(f"{name}: {ratio:.2f} (at most {bound})")
    return any(ratio > bound for ratio, bound in ratios.values())


if __name__ == "__main__":
    sys.exit(main())
