"""The ops by which the addends of a Partial combine, and what each does to each dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from placements.dtypes import float_limits, is_float
from placements.errors import PlacementError, brief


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
OPS = tuple(REDUCTIONS)
OP_ALIASES = {"product": "prod", "mean": "avg"}
UNREDUCED_OPS = ("sum", "max", "min")  # those that JAX's unreduced axes may have
BITWISE_OPS = {"bor": "any", "band": "all"}  # PyTorch's, which Layout then allows only for bools


def op_name(op: object) -> str:
    """Return the standard name of a reduction that is given by name or as a member of an enum.

    Our ReduceOp, PyTorch's ReduceOp, Paddle's ReduceType and JAX's UnreducedKind are all read by
    their members' names. A bare number is refused, as those enums number the ops differently.
    """
    if isinstance(op, str):
        name = op.lower()
    else:
        member = getattr(op, "op", op)  # an instance of PyTorch's ReduceOp wraps the member
        is_member = hasattr(type(member), "__members__")
        name = str(getattr(member, "name", "")).lower().removeprefix("kred") if is_member else ""
        name = BITWISE_OPS.get(name, name)
    name = OP_ALIASES.get(name, name)
    if name not in OPS:
        why = " (a number is a different op in each framework)" if isinstance(op, int) else ""
        raise PlacementError(f"unknown Partial op {brief(op)}{why}; the ops are {', '.join(OPS)}")
    return name


def check_op(op: str, dtype: np.dtype[Any]) -> None:
    """Refuse a reduction that has no meaning on `dtype`."""
    if op == "avg" and not (is_float(dtype) or dtype.kind == "c"):
        needs = "a float or complex dtype"
    elif op in ("any", "all") and dtype.kind != "b":
        needs = "dtype bool"
    elif op in ("max", "min") and dtype.kind == "c":
        needs = "a real dtype"
    elif op == "sum" and dtype.kind == "V" and dtype.name == "float8_e8m0fnu":
        needs = "a dtype that has a zero"
    else:
        return
    raise PlacementError(f"Partial({op!r}) needs {needs}, not {dtype}")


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


def has_headroom(dtype: np.dtype[Any]) -> bool:
    """Tell whether values may be scaled by a group's size and still stay in range."""
    return dtype.itemsize >= 4


def may_go_first(op: str, earlier: str, headroom: bool) -> bool:
    """Tell whether `op` may be applied before the op of an earlier axis.

    Sum and avg commute, but summing first makes the values in between larger.
    """
    return op == earlier or ({op, earlier} == {"sum", "avg"} and (headroom or op == "avg"))


def due_together(ops: Sequence[str], op: str) -> int:
    """Return how many addend axes a step must reduce if it applies `op` in float16 or float8.

    `ops` has the op of each Partial axis, in mesh order. A step combines in float32, but stores its
    result in the tensor's own type. Had it added only 4e4 + 4e4 of the addends 4e4, 4e4, -4e4 and
    -4e4, that would be infinite in float16, though the whole sum is 0. So a sum or a product is
    done in one step, and a sum waits for the averages that commute with it.

    >>> due_together(["sum", "sum", "max", "sum"], "sum"), due_together(["avg", "avg"], "avg")
    (2, 0)
    """
    if not REDUCTIONS[op].accumulates:
        return 0
    commuting = ("sum", "avg") if op == "sum" else (op,)
    return next((count for count, other in enumerate(ops) if other not in commuting), len(ops))
