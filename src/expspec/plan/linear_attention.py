"""The kernel packages for Gated DeltaNet layers, and the specs that cannot train without them."""

from expspec.plan.layer_types import gated_deltanet_layers
from expspec.sources.inputs import Inputs
from expspec.spec.model import Spec

FLA, FLA_VERSION = "flash-linear-attention", "0.6.0"
BUILD_CAUSAL_CONV = "Run `pip install --no-build-isolation causal-conv1d` after install.sh, or do not pack."
"""It is compiled against the installed torch, so a requirements file cannot install it."""


def linear_layers(inputs: Inputs) -> int:
    return gated_deltanet_layers(model.config) if (model := inputs.models.get("model")) else 0


def needs_kernels(spec: Spec, inputs: Inputs) -> bool:
    """Whether the layers get the boundaries of packed rows, which transformers' own code refuses."""
    if spec.sft is None:
        return False
    marks_rows = spec.sft.packing and spec.trl.get("packing_strategy") != "wrapped"
    return bool((marks_rows or spec.trl.get("padding_free")) and linear_layers(inputs))
