"""Small safetensors models, adapters and trainer logs, written without torch."""

import json

import numpy as np

from expspec.weights.dtypes import encode, rounded

WIDTH = 16
Q = "model.layers.0.self_attn.q_proj"
UP = "model.layers.0.mlp.up_proj"
EMBED = "model.embed_tokens.weight"


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_tensors(path, tensors, dtype="F32"):
    """Values are arrays, stored as `dtype`, or (dtype, shape, bytes)."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, value in tensors.items():
        stored, shape, raw = value if isinstance(value, tuple) else (dtype, value.shape, encode(value, dtype).tobytes())
        header[name] = {"dtype": stored, "shape": list(shape), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    return write_raw(path, header, data)


def write_model(folder, tensors, stored="F32", shards=1, **config):
    names = list(tensors)
    if shards == 1:
        write_tensors(folder / "model.safetensors", tensors, stored)
    else:
        places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(names)}
        for file in set(places.values()):
            write_tensors(folder / file, {name: tensors[name] for name in names if places[name] == file}, stored)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def noise(shape, seed=0, size=0.02):
    return (np.random.default_rng(seed).standard_normal(shape) * size).astype(np.float32)


def language_model(prefix="model.", exact_in="BF16"):
    shapes = {
        "embed_tokens": (40, WIDTH),
        "layers.0.self_attn.q_proj": (WIDTH, WIDTH),
        "layers.0.mlp.up_proj": (3 * WIDTH, WIDTH),
        "norm": (WIDTH,),
    }
    return {
        f"{prefix}{name}.weight": rounded(noise(shape, i), exact_in) for i, (name, shape) in enumerate(shapes.items())
    }


def trained(tensors, size=1e-3):
    return {name: value + noise(value.shape, 99, size) for name, value in tensors.items()}


def lora_tensors(prefix="base_model.model.model.", rank=4, b_size=0.05, seed=0):
    tensors = {}
    for index, (module, height) in enumerate((("self_attn.q_proj", WIDTH), ("mlp.up_proj", 3 * WIDTH))):
        tensors[f"{prefix}layers.0.{module}.lora_A.weight"] = noise((rank, WIDTH), 10 + index, 0.2)
        tensors[f"{prefix}layers.0.{module}.lora_B.weight"] = noise((height, rank), 20 + index + seed, b_size)
    return tensors


def write_adapter(folder, tensors=None, **config):
    write_tensors(folder / "adapter_model.safetensors", lora_tensors() if tensors is None else tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8, **config}))
    return folder


def product(tensors, module):
    """B·A of a module of `lora_tensors()`, in float64."""
    a, b = (tensors[f"base_model.model.{module}.lora_{part}.weight"].astype(np.float64) for part in "AB")
    return b @ a


def sft_entries(steps=20, every=1, **values):
    """A healthy log. A value replaces a key's; a function is called with the step, and `...` leaves the key out."""
    healthy = {"loss": lambda step: 1 + 3 * 0.9**step, "grad_norm": 0.8, "learning_rate": 1e-4}
    entries = []
    for step in range(every, steps + 1, every):
        entry = {key: value(step) if callable(value) else value for key, value in (healthy | values).items()}
        entries.append({"step": step} | {key: value for key, value in entry.items() if value is not ...})
    return entries


def grpo_entries(steps=20, every=1, **values):
    healthy = {"loss": -0.02, "reward": 0.4, "reward_std": 0.2, "frac_reward_zero_std": 0.0}
    return sft_entries(steps, every, **(healthy | values))


def write_log(folder, entries, **state):
    steps = entries[-1]["step"] if entries else 0
    path = folder / "trainer_state.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"global_step": steps, "max_steps": steps, "log_history": entries, **state}, indent=2))
    return path


def statuses(result):
    """The worst status of each rule that did not pass, for a report or weight evidence."""
    order = ("warn", "unverified", "fail")
    found = sorted((f for f in result.findings if f.status in order), key=lambda f: order.index(f.status))
    return {finding.rule: finding.status for finding in found}


def messages(result):
    return "\n".join(finding.message for finding in result.findings if finding.status != "pass")
