"""Ops that join tensors, or add a border to one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from placements.errors import brief
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.factors import ANY_PARTIAL, Linear
from planner.ops.rule import Call, Operand, Place, as_operand, axis_of, register
from planner.ops.rules.elementwise import passes_with

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


def _joined(arrays: Any) -> tuple[list[Operand], list[Linear], list[np.dtype[Any]]]:
    """Return the operands of a join, the one group in which it is linear, and its dtype."""
    if not isinstance(arrays, list | tuple) or not arrays:
        raise PlanError(f"it takes a list of at least one tensor, not {brief(arrays)}")
    operands = [as_operand(array) for array in arrays]
    dtype = np.result_type(*[operand.dtype for operand in operands])
    return operands, [Linear(tuple(range(len(operands))), ANY_PARTIAL)], [dtype]


@register("concatenate", "concat")
def _concatenate(arrays: Any, axis: int | None = 0) -> Call:
    operands, linear, dtypes = _joined(arrays)
    shapes = [operand.shape for operand in operands]
    if axis is None:
        factors = families.replicated(shapes, [(sum(map(math.prod, shapes)),)], linear)
    else:
        dim, first = axis_of(axis, len(shapes[0])), shapes[0]
        if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
            raise PlanError(f"shapes {brief(shapes)} may differ only in dim {dim}")
        shape = (*first[:dim], sum(shape[dim] for shape in shapes), *first[dim + 1 :])
        factors = families.along(shapes, [shape], [dim] if len(shapes) > 1 else [], linear)
    return Call(operands, factors, lambda _, *own: np.concatenate(own, axis), dtypes)


@register("stack")
def _stack(arrays: Any, axis: int = 0) -> Call:
    operands, linear, dtypes = _joined(arrays)
    if len(shapes := {operand.shape for operand in operands}) > 1:
        raise PlanError(f"the tensors must have one shape, not {brief(sorted(shapes))}")
    made, dim = families.FactorList(), axis_of(axis, operands[0].ndim + 1)
    dims = [made.new(length) for length in operands[0].shape]
    result = [*dims[:dim], made.whole(len(operands)), *dims[dim:]]
    factors = made.op([dims] * len(operands), [result], linear)
    return Call(operands, factors, lambda _, *own: np.stack(own, dim), dtypes)


@register("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Call:
    x = as_operand(array)
    if mode != "constant" and mode not in _COPYING_MODES:
        raise PlanError(f"the modes are constant, {', '.join(_COPYING_MODES)}, not {brief(mode)}")
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    if widths.size and (widths.dtype.kind not in "iu" or (widths < 0).any()):
        raise PlanError(f"pad_width must be whole numbers from 0, not {brief(pad_width)}")
    padded = [at for at in range(x.ndim) if widths[at].any()]
    values = np.broadcast_to(constant_values, (x.ndim, 2))
    options: dict[str, Any] = {"constant_values": values} if mode == "constant" else {"mode": mode}

    def compute(place: Place, own: Array) -> Any:
        return np.pad(own, widths, **options) if padded else own

    shape = tuple(length + int(width.sum()) for length, width in zip(x.shape, widths))
    constants = [values[padded]] if mode == "constant" else []
    linear = [Linear((0,), passes_with(ANY_PARTIAL, constants))]
    return Call([x], families.along([x.shape], [shape], padded, linear), compute)
