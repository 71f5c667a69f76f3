"""Converting between stored bits and numbers, including for dtypes that numpy lacks, such as bf16 and fp8."""

from functools import cache

import numpy as np

from expspec.weights.header import BITS, FLOAT_BITS

NAMES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
HALVES = ("BF16", "F16")

_NATIVE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)}}
_INFINITY = {"F64": 0x7FF << 52, "F32": 0xFF << 23, "F16": 0x1F << 10, "BF16": 0xFF << 7}
# Mantissa bits, exponent bias, and the codes that are not finite.
_SMALL = {
    "F8_E4M3": (3, 7, (0x7F, 0xFF)),
    "F8_E5M2": (2, 15, (*range(0x7C, 0x80), *range(0xFC, 0x100))),
    "F8_E4M3FNUZ": (3, 8, (0x80,)),
    "F8_E5M2FNUZ": (2, 16, (0x80,)),
    "F6_E2M3": (3, 1, ()),
    "F6_E3M2": (2, 3, ()),
    "F4": (1, 1, ()),
}


@cache
def storage(dtype: str) -> np.dtype:
    """The unsigned integer type that holds one element's bits."""
    return np.dtype(f"<u{max(1, BITS[dtype] // 8)}")


def decode(bits: np.ndarray, dtype: str, spare: np.ndarray | None = None) -> np.ndarray:
    """The values of stored elements: float32 where that is exact, else float64.

    The result may share memory with `bits`, or with `spare`, a uint32 array of their shape.
    """
    wide = np.empty(bits.shape, np.uint32) if spare is None else spare
    if dtype == "BF16":
        wide[...] = bits
        wide <<= 16
        return wide.view(np.float32)
    if dtype == "F32":
        return bits.view(np.float32)
    if dtype in FLOAT_BITS and BITS[dtype] <= 16:
        return _table(dtype).take(bits, mode="clip", out=wide.view(np.float32))
    return bits.view(_NATIVE.get(dtype, bits.dtype)).astype(np.float64, copy=False)


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round values to F64, F32, F16 or BF16, ties to even, and return their bits."""
    if dtype != "BF16":
        with np.errstate(over="ignore"):
            return values.astype(_NATIVE[dtype]).view(storage(dtype))
    wide = np.ascontiguousarray(values, np.float32).view(np.uint32)
    nearest = wide >> 16
    nearest &= 1
    nearest += 0x7FFF
    nearest += wide
    nearest >>= 16
    bits = nearest.astype(np.uint16)
    bits[np.isnan(values)] = 0x7FC0
    return bits


def is_plain_float(dtype: str) -> bool:
    """Whether the dtype is a float of 16 bits or more. Narrower floats are quantised and need scales."""
    return dtype in _INFINITY


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return decode(encode(values, dtype), dtype)


def count_nonfinite(bits: np.ndarray, dtype: str) -> int:
    if dtype not in FLOAT_BITS or not bits.size:
        return 0
    if infinity := _INFINITY.get(dtype):
        # Read as signed, the largest code is the largest positive value; read as unsigned, the most negative one.
        sign = 1 << (BITS[dtype] - 1)
        if bits.view(f"<i{bits.itemsize}").max() < infinity and bits.max() < sign | infinity:
            return 0
    return bits.size - int(np.count_nonzero(np.isfinite(decode(bits, dtype))))


@cache
def _table(dtype: str) -> np.ndarray:
    """The value of every code of a narrow float."""
    codes = np.arange(2 ** BITS[dtype])
    if dtype == "F16":
        return codes.astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype == "F8_E8M0":
        return np.where(codes == 0xFF, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    width, bias, nonfinite = _SMALL[dtype]
    negative, magnitude = np.divmod(codes, 2 ** (BITS[dtype] - 1))
    exponent, mantissa = np.divmod(magnitude, 2**width)
    values = (1 - 2 * negative) * ((exponent > 0) + mantissa / 2**width) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[list(nonfinite)] = np.nan
    return values.astype(np.float32)
