"""Write a synthetic pair of sharded bf16 safetensors models (numpy only).

    audit_pair.py OUT --gb N --changed FRACTION [--tensors COUNT]

OUT/base and OUT/ckpt get Qwen-like tensors, about N decimal GB per side. In
ckpt each element is moved by one ulp with probability FRACTION (0: identical,
1: every element). OUT/truth.json holds the expected statistics, in float64.
With --tensors, each side has that many tensors of 64 elements instead.
The same --gb and --seed give the same base whatever FRACTION is.
"""

import argparse
import json
import math
import struct
from pathlib import Path

import numpy as np

CHUNK = 1 << 20  # elements generated at a time


def shapes(gb):
    """A vocabulary embedding (up to about 1/3 of the bytes), then decoder layers."""
    total, vocab = int(gb * 1e9 / 2), 151936
    h = max(64, min(4096, int(total / 3 / vocab) // 128 * 128))
    vocab = max(1, min(vocab, total // 3 // h))
    ff, kv = 3 * h, h // 4
    layer = {
        "input_layernorm": (h,),
        "post_attention_layernorm": (h,),
        "self_attn.q_proj": (h, h),
        "self_attn.k_proj": (kv, h),
        "self_attn.v_proj": (kv, h),
        "self_attn.o_proj": (h, h),
        "self_attn.q_norm": (128,),
        "self_attn.k_norm": (128,),
        "mlp.gate_proj": (ff, h),
        "mlp.up_proj": (ff, h),
        "mlp.down_proj": (h, ff),
    }
    per_layer = sum(math.prod(s) for s in layer.values())
    out = [("model.embed_tokens.weight", (vocab, h))]
    for i in range(max(1, round((total - vocab * h) / per_layer))):
        out += [(f"model.layers.{i}.{n}.weight", s) for n, s in layer.items()]
    return [*out, ("model.norm.weight", (h,))]


def tiny_shapes(count):
    """A mixture of experts that is nearly all names and headers."""
    return [(f"model.layers.{i // 512}.mlp.experts.{i % 512}.up_proj.weight", (8, 8)) for i in range(count)]


def shard(tensors, limit):
    shards, size = [[]], 0
    for name, shape in tensors:
        n = 2 * math.prod(shape)
        if shards[-1] and size + n > limit:
            shards.append([])
            size = 0
        shards[-1].append((name, shape))
        size += n
    return shards


def header(tensors):
    meta, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in tensors:
        end = offset + 2 * math.prod(shape)
        meta[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    raw = json.dumps(meta, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    return struct.pack("<Q", len(raw)) + raw


def widen(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def main():
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("out", type=Path)
    p.add_argument("--gb", type=float, default=1.5)
    p.add_argument("--changed", type=float, default=0.02)
    p.add_argument("--shards", type=int, default=3, help="approximate shard count")
    p.add_argument("--tensors", type=int, help="write this many tiny tensors, and ignore --gb")
    p.add_argument("--seed", type=int, default=0)
    args = p.parse_args()
    if args.gb <= 0 or args.shards < 1 or not 0 <= args.changed <= 1:
        p.error("need --gb > 0, --shards >= 1 and 0 <= --changed <= 1")

    weights, edits = (np.random.default_rng([args.seed, i]) for i in (0, 1))
    # Chunks are random windows into one N(0, 0.02) pool: much faster than fresh draws.
    pool = weights.standard_normal(8 * CHUNK, dtype=np.float32) * np.float32(0.02)
    pool = (pool.view(np.uint32) >> 16).astype(np.uint16)
    flips = (edits.random(8 * CHUNK) < args.changed).astype(np.uint16)

    tensors = tiny_shapes(args.tensors) if args.tensors else shapes(args.gb)
    elements = sum(math.prod(s) for _, s in tensors)
    shards = shard(tensors, 2 * elements / args.shards * 1.1)
    base, ckpt = args.out / "base", args.out / "ckpt"
    for d in (base, ckpt):
        d.mkdir(parents=True, exist_ok=True)
        if any(d.iterdir()):
            p.error(f"{d} is not empty")

    weight_map, changed, changed_tensors, max_abs, sumsq = {}, 0, 0, 0.0, 0.0
    for i, group in enumerate(shards, 1):
        file = f"model-{i:05d}-of-{len(shards):05d}.safetensors"
        with open(base / file, "wb") as fa, open(ckpt / file, "wb") as fb:
            fa.write(header(group))
            fb.write(header(group))
            for name, shape in group:
                weight_map[name], before, size = file, changed, math.prod(shape)
                for start in range(0, size, CHUNK):
                    n = min(CHUNK, size - start)
                    a = pool[weights.integers(7 * CHUNK) :][:n]
                    b = a ^ flips[edits.integers(7 * CHUNK) :][:n]  # last mantissa bit: one ulp
                    at = slice(None) if args.changed == 1 else np.flatnonzero(a != b)
                    delta = widen(b[at]) - widen(a[at])
                    changed += delta.size
                    sumsq += float(np.square(delta).sum())
                    max_abs = max(max_abs, float(np.abs(delta).max(initial=0)))
                    fa.write(a.astype("<u2", copy=False))
                    fb.write(b.astype("<u2", copy=False))
                changed_tensors += changed > before

    index = {"metadata": {"total_size": 2 * elements}, "weight_map": weight_map}
    for d in (base, ckpt):
        (d / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    truth = {
        "tensors": len(tensors),
        "elements": elements,
        "changed_tensors": changed_tensors,
        "changed_elements": changed,
        "max_abs": max_abs,
        "l2": math.sqrt(sumsq),
        "nonfinite": 0,
    }
    (args.out / "truth.json").write_text(json.dumps(truth) + "\n")
    print(json.dumps(truth))


if __name__ == "__main__":
    main()
