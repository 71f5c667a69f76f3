"""Triton's need for a C compiler and Python's headers."""

import re

from expspec.core.rules import Rule
from expspec.plan.methods import method_of
from expspec.spec.model import Spec
from expspec.spec.trl_keys import minor_release

TRITON_COMPILES = Rule(
    "triton-can-compile",
    reason="On a GPU, TRL computes log-probabilities with Triton, which builds a C extension when it is first used. "
    "Without a C compiler and Python.h, the first forward pass fails.",
    fix="Install gcc and Python's headers (`apt-get install gcc libc6-dev python3-dev`), load a compiler module, or "
    "set `CC` in `target.env`. In a container, use an image that has them, such as `python:3.11` or a `-devel` one.",
)

FUSED_HEAD = (1, 15)
_WITHOUT_COMPILER = re.compile(r"(^|[/#])(python:[\w.]*-?(slim|alpine)|nvidia/cuda:[\w.-]*-(runtime|base)\b)")
_BRINGS_COMPILER = re.compile(r"gcc|g\+\+|clang|build-essential|build-base|compiler")


def has_fused_head(spec: Spec, trl: str) -> bool:
    """Whether this release of TRL computes the loss from the head's weight, without calling the head."""
    return minor_release(trl) >= FUSED_HEAD and not method_of(spec).keeps_full_logits


def uses_triton(spec: Spec, trl: str) -> bool:
    """Whether training on a GPU runs a Triton kernel, with this release of TRL."""
    return has_fused_head(spec, trl) or bool(spec.trl.get("use_liger_kernel") or spec.trl.get("torch_compile"))


def image_lacks_compiler(spec: Spec) -> bool:
    """Whether the target's image is of a kind that has no C compiler, and nothing in the target adds one."""
    target = spec.target
    is_added = "CC" in target.env or any(map(_BRINGS_COMPILER.search, target.setup))
    return bool(_WITHOUT_COMPILER.search(target.image or "")) and not is_added
