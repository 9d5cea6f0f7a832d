"""The ops by which the addends of a Partial combine, and what each does to each dtype."""

from typing import Any, NamedTuple

import numpy as np

from placements.dtypes import float_limits, is_float


class Reduction(NamedTuple):
    """One op. `avg` adds, and whoever applies it divides at the end."""

    ufunc: np.ufunc
    # Whether combining a value with itself changes it. If so, only one replica may keep its value
    # when replicas become addends, and a result part of the way can be larger than the last.
    accumulates: bool


REDUCTIONS = {
    "sum": Reduction(np.add, accumulates=True),
    "avg": Reduction(np.add, accumulates=False),
    "max": Reduction(np.maximum, accumulates=False),
    "min": Reduction(np.minimum, accumulates=False),
    "prod": Reduction(np.multiply, accumulates=True),
    "any": Reduction(np.logical_or, accumulates=False),
    "all": Reduction(np.logical_and, accumulates=False),
}


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which addends are combined: float32 for floats under 32 bits."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def has_short_range(dtype: np.dtype[Any]) -> bool:
    """Tell whether a value can fit in the working type and not in this one.

    That is so for float16 and float8. bfloat16 has fewer digits than float32, but the same range.
    """
    return dtype.itemsize < 4 and is_float(dtype) and dtype.name != "bfloat16"


def identity(op: str, dtype: np.dtype[Any]) -> complex:
    """Return the value that `op` ignores. For a float sum it is -0.0, since -0.0 + 0.0 is 0.0.

    >>> identity("sum", np.dtype("float32")), identity("min", np.dtype("int8"))
    (-0.0, 127)
    """
    if dtype.kind == "b":
        return op in ("prod", "min", "all")
    if op == "prod":
        return 1
    if op in ("sum", "avg"):
        return complex(-0.0, -0.0) if dtype.kind == "c" else -0.0 if is_float(dtype) else 0
    if not is_float(dtype):
        return int(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)
    infinity = -np.inf if op == "max" else np.inf
    if np.array(infinity).astype(dtype).astype(np.float64) == infinity:
        return infinity
    limits = float_limits(dtype)  # most float8 types have no infinity
    return float(limits.min if op == "max" else limits.max)
