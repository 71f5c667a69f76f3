"""Comparing a merged tensor with its expected values, allowing for the rounding of a correct merge."""

import numpy as np

from expspec.weights.dtypes import HALVES, encode, is_plain_float, rounded
from expspec.weights.header import TensorInfo
from expspec.weights.merge_plan import Rows, TensorPlan, rows_of
from expspec.weights.stream import read_values


def count_wrong(plan: TensorPlan, saved: TensorInfo) -> int:
    """Count the elements that rounding cannot explain. The shapes must match."""
    if not is_plain_float(saved.dtype):
        return saved.elements
    wrong = 0
    for rows in rows_of(plan):
        values = read_values(saved, rows.start, rows.stop).reshape(rows.base.shape)
        if np.array_equal(encode(rows.merged(), saved.dtype), encode(values, saved.dtype)):
            continue
        tolerance, fewest = _tolerance(rows), values.size
        # The base may have been loaded in one precision and the result saved in another.
        for working in ("F32", *HALVES):
            exact = rows.merged(rounded(rows.base, working))
            allowed = np.abs(rounded(rounded(exact, working), saved.dtype) - exact) + tolerance
            fewest = min(fewest, values.size - int(np.count_nonzero(np.abs(values - exact) <= allowed)))
            if not fewest:
                break
        wrong += fewest
    return wrong


def _tolerance(rows: Rows) -> np.ndarray:
    """The error from keeping A, B and their product in bf16, doubled because it can also flip the final rounding.

    Each term of the product is off by up to 2^-7 of itself, independently of the others.
    """
    terms = np.sqrt(np.square(rows.left) @ np.square(rows.right))
    tolerance = terms * 2**-5 + np.abs(rows.left @ rows.right) * 2**-6 + np.abs(rows.base) * 2**-21
    if rows.magnitude is not None:
        tolerance += np.abs(rows.merged()) * 2**-5
    return tolerance
