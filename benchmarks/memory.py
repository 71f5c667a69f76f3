"""The memory estimate against peaks that others measured on GPUs.

    python benchmarks/memory.py [POINTS.json]

`memory_points.json` has each peak, its settings and the line where it was published.
Each point becomes a spec, which must not fail the `memory-fits` rule. To compute the error, the
workload is then told one fact that a spec cannot state: whether the point's framework materializes the full logits.
"""

import argparse
import json
import runpy
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from expspec.plan.context import ValidationContext
from expspec.plan.hardware.gpus import GIB
from expspec.plan.hardware.memory import estimate
from expspec.plan.hardware.workload import models_of, workload_of
from expspec.plan.rules.memory import memory_fits
from expspec.sources.inputs import Inputs
from expspec.sources.model import ModelFacts
from expspec.spec.loader import load

POINTS = Path(__file__).resolve().with_name("memory_points.json")


def decoder(model_type, layers, hidden, mlp, heads, kv_heads, vocabulary, **rest):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}
    return {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **sizes, **rest}


CONFIGS = {
    "meta-llama/Llama-3.2-3B": decoder("llama", 28, 3072, 8192, 24, 8, 128256, tie_word_embeddings=True),
    "meta-llama/Llama-2-70b-hf": decoder("llama", 80, 8192, 28672, 64, 8, 32000),
    "Qwen/Qwen2.5-7B": decoder("qwen2", 28, 3584, 18944, 28, 4, 152064),
    # The first Qwen is not in transformers. It has the shapes of a Qwen2, with q, k and v in one matrix, `c_attn`.
    "qwen-7b-chat (Qwen 1)": decoder("qwen2", 32, 4096, 11008, 32, 32, 151936),
    "Qwen/Qwen3-VL-4B-Instruct": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": decoder("qwen3_vl_text", 36, 2560, 9728, 32, 8, 151936, head_dim=128),
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560},
    },
}
TARGETS = {
    "q,v,o + MLP": ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "c_attn": ["q_proj", "k_proj", "v_proj"],
}
LANGUAGE_MODEL = r".*language_model.*_proj"
STRATEGIES = {"none": "ddp", "fsdp FULL_SHARD": "fsdp2"}
# The A100 points include peaks above 40 GB. A point that names no GPU gets the smallest that holds its peak.
DEVICES = {"A100": "A100-80GB"}
# A "GB" read off nvidia-smi or a training log is a GiB.
UNITS = {"GiB": GIB, "GB": GIB, "bytes": 1}
METRICS = {"peak active": "allocated", "torch max_memory_reserved": "reserved"}


@dataclass
class Result:
    name: str
    measured: float
    estimated: float
    certain: float
    status: str

    @property
    def error(self):
        return self.estimated / self.measured - 1


def spec_of(point):
    measured = point["peak_per_gpu"] * UNITS[point["unit"]]
    unnamed = "A10G" if measured < 22 * GIB else "A100"
    # All of them load the model in 16 bits. DeepSpeed adds fp32 copies, and PEFT makes its adapters in fp32.
    keeps_fp32 = "zero" in point["sharding"] or (point["method"] != "full" and point["framework"] != "torchtune")
    spec = {
        "expspec": 1,
        "name": point["id"],
        "method": "sft",
        "model": {"path": "model"},
        "data": {"train": {"path": "rows.jsonl"}},
        "train": {
            "learning_rate": 1e-4,
            "steps": 1,
            "batch_size": point["per_device_batch"] * point["n_gpus"],
            "precision": "bf16-mixed" if keeps_fp32 else "bf16",
            "activation_checkpointing": point["gradient_checkpointing"],
        },
        "sft": {"max_tokens": point["seq_len"], "packing": point["packed"]},
        "target": {
            "device": DEVICES.get(point["gpu"], point["gpu"]) or unnamed,
            "devices_per_node": point["n_gpus"],
            "strategy": STRATEGIES.get(point["sharding"], point["sharding"]),
            "micro_batch_size": point["per_device_batch"],
            "attention": "flash_attention_2" if point.get("flash_attention") else "sdpa",
        },
        "trl": {"activation_offloading": bool(point.get("activation_offloading"))},
    }
    if point["method"] != "full":
        targets = LANGUAGE_MODEL if point.get("vision_frozen") else point["lora_targets"]
        targets = TARGETS.get(targets, targets) if isinstance(targets, str) else targets
        quantize = "nf4" if point["method"] == "qlora" else None
        spec["lora"] = {"rank": point["lora_r"], "targets": targets, "quantize": quantize}
        spec["lora"]["double_quantize"] = bool(point.get("double_quantization"))
    return spec


def judge(point, folder):
    path = folder / "spec.yaml"
    path.write_text(yaml.safe_dump(spec_of(point)))
    draft = ValidationContext(load(path), Inputs(models={"model": ModelFacts(CONFIGS[point["model"]])}))
    (finding,) = [result for result in memory_fits(draft) if getattr(result, "rule", None) == "memory-fits"]
    work = workload_of(draft.spec, draft.inputs, models_of(draft.inputs), draft.batch)
    found = estimate(replace(work, full_logits=not (point.get("chunked_loss") or point.get("liger"))))
    estimated = getattr(found, METRICS.get(point["metric"], "peak"))
    return Result(point["id"], point["peak_per_gpu"] * UNITS[point["unit"]], estimated, found.certain, finding.status)


def results(path=POINTS):
    with tempfile.TemporaryDirectory() as folder:
        return [judge(point, Path(folder)) for point in json.loads(path.read_text()) if point["model"] in CONFIGS]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("points", nargs="?", type=Path, default=POINTS)
    path = parser.parse_args().points
    if not path.is_file():
        parser.error(f"there is no file {path}")
    found = results(path)
    print(f"{'GiB on each GPU':32}{'measured':>9}{'estimate':>10}{'error':>8}{'certain':>9}  memory-fits")
    for r in found:
        sizes = f"{r.measured / GIB:9.1f}{r.estimated / GIB:10.1f}{r.error:+8.0%}{r.certain / GIB:9.1f}"
        print(f"{r.name:32}{sizes}  {r.status}")
    errors = [abs(result.error) for result in found]
    print(f"\n{len(found)} of {len(json.loads(path.read_text()))} points modelled")
    print(f"median error {statistics.median(errors):.1%}, largest {max(errors):.1%}")
    print(f"refused: {sum(result.status == 'fail' for result in found)}")
    print()
    runpy.run_path(str(Path(__file__).with_name("memory_evogame.py")), run_name="__main__")


if __name__ == "__main__":
    main()
