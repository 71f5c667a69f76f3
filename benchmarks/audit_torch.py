"""The weight audit a competent user writes with torch + safetensors.

    audit_torch.py BASE_DIR CKPT_DIR [--no-finite] [--sha256]

Kept fair: shards are opened once, tensors are loaded one at a time, equal
tensors skip the delta statistics, the delta is computed once and in place, and
the NaN/Inf count runs only where a cheap reduction says there is one.
Comparison is by value, as torch.equal does it (-0.0 == 0.0, NaN != NaN).
Prints one JSON line; "audit_s" excludes the imports.
"""

import argparse
import hashlib
import json
import math
import sys
import time
from pathlib import Path

import torch
from safetensors import safe_open


def open_model(directory):
    """Map each tensor name to the open shard that holds it."""
    handles = [safe_open(f, framework="pt") for f in sorted(directory.glob("*.safetensors"))]
    if not handles:
        sys.exit(f"no .safetensors files in {directory}")
    return {name: h for h in handles for name in h.keys()}  # noqa: SIM118


def sha256(path):
    digest = hashlib.sha256()
    with open(path, "rb") as f:
        while block := f.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@torch.inference_mode()
def main():
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("base", type=Path)
    p.add_argument("ckpt", type=Path)
    p.add_argument("--no-finite", action="store_true", help="skip the NaN/Inf count")
    p.add_argument("--sha256", action="store_true", help="also hash every shard of both models")
    args = p.parse_args()

    start = time.perf_counter()
    base, ckpt = open_model(args.base), open_model(args.ckpt)
    if base.keys() != ckpt.keys():
        sys.exit(f"tensor names differ: {sorted(base.keys() ^ ckpt.keys())[:10]}")

    elements = changed_tensors = changed = nonfinite = 0
    max_abs = sumsq = 0.0
    for name in base:
        a, b = base[name].get_tensor(name), ckpt[name].get_tensor(name)
        if a.shape != b.shape:
            sys.exit(f"{name}: shape {tuple(a.shape)} != {tuple(b.shape)}")
        elements += a.numel()
        if not args.no_finite and not b.sum().isfinite():
            nonfinite += b.numel() - int(torch.count_nonzero(b.isfinite()))
        if torch.equal(a, b):
            continue
        changed_tensors += 1
        changed += int(torch.count_nonzero(a != b))
        delta = b.to(torch.float32, copy=True).sub_(a.float())
        sumsq += delta.norm().item() ** 2
        max_abs = max(max_abs, delta.abs_().max().item())
        del delta

    result = {
        "tensors": len(base),
        "elements": elements,
        "changed_tensors": changed_tensors,
        "changed_elements": changed,
        "max_abs": max_abs,
        "l2": math.sqrt(sumsq),
        "nonfinite": None if args.no_finite else nonfinite,
    }
    if args.sha256:
        result["sha256"] = {str(f): sha256(f) for d in (args.base, args.ckpt) for f in sorted(d.glob("*.safetensors"))}
    print(json.dumps({**result, "audit_s": round(time.perf_counter() - start, 3)}))


if __name__ == "__main__":
    main()
