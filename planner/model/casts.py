"""Cast floats without losing them: no overflow, and nothing narrowed that must stay wide."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placements.dtypes import float_limits, is_float
from planner.errors import PlanError
from planner.model.tensors import DType


@cache
def may_overflow(old: DType, new: DType) -> bool:
    """Tell whether a cast is to a float type of a smaller range."""
    return old != new and float(float_limits(new).max) < float(float_limits(old).max)


def barely_narrows(old: DType, new: DType) -> bool:
    """Tell whether only the last 0.2% of the range overflows, as from float32 to bfloat16.

    Constants such as a mask's `finfo.min` lie there, and no weight that is being trained does.
    """
    return bool(float_limits(old).maxexp == float_limits(new).maxexp)


def overflow_error(name: str, dtype: DType) -> PlanError:
    """Word the error for a tensor that a cast would spoil."""
    return PlanError(
        f"{name!r} has values beyond ±{float(float_limits(dtype).max):.5g}, which a cast to "
        f"{dtype} would make infinite; use a type of a wider range, or leave that tensor out"
    )


def cast_into(out: NDArray[Any], values: NDArray[Any], name: str) -> None:
    """Copy values of the tensor `name` to an array of any float type, rounding as torch does."""
    with np.errstate(all="ignore"):
        by_float32 = out.itemsize == 2 and values.itemsize == 8  # torch rounds to that on the way
        out[...] = values.astype(np.float32) if by_float32 else values
        is_suspect = may_overflow(values.dtype, out.dtype) and not _is_all_finite(out)
        if is_suspect and (np.isinf(out) & np.isfinite(values)).any():
            raise overflow_error(name, out.dtype)


def _is_all_finite(array: NDArray[Any]) -> bool:
    """Look at floats as integers, which is many times as fast as np.isfinite for 16 bits.

    The largest signed integer is the largest positive float or NaN, and the largest unsigned one
    is the same for the negative ones.
    """
    for kind, infinity in (("i", np.inf), ("u", -np.inf)):
        integers = f"{kind}{array.itemsize}"
        if array.view(integers).max(initial=0) >= np.array(infinity, array.dtype).view(integers):
            return False
    return True


def is_quantised(dtype: DType) -> bool:
    """Tell whether weights of this type mean something only beside their scales."""
    return dtype.kind != "c" and (dtype.itemsize == 1 or not is_float(dtype))


def check_cast(name: str, old: DType, new: DType) -> None:
    """Refuse a change of type other than from one ordinary float to another."""
    if old == new:
        return
    if is_quantised(new):
        raise PlanError(
            f"{name!r} cannot be cast from {old} to {new}: that is quantising, which needs new "
            "scales; quantise the model first, and its scales will follow their weights"
        )
    if is_quantised(old) or not (is_float(old) and is_float(new)):
        raise PlanError(
            f"{name!r} cannot be cast from {old} to {new}: only floats of 16 bits or more are "
            "cast, as a quantised weight would have to be multiplied by its scales"
        )
