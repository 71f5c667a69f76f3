"""Streaming and comparing safetensors without torch. Reading headers does not import numpy."""

from expspec.weights.folder import read_headers
from expspec.weights.header import TensorInfo

__all__ = ["TensorInfo", "read_headers"]
