"""Ops that reduce some dims, or run along one: sums, extremes, running sums and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from placements.dtypes import as_numpy_dtype
from placements.errors import whole
from placements.reductions import REDUCTIONS, identity, working_dtype
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.factors import Linear
from planner.ops.rule import Call, Operand, Place, as_operand, axes_of, axis_of, dtype_of, register
from planner.ops.rules.elementwise import as_floats, float_dtype


def _result_dtype(function: Callable[..., Any], x: Operand, dtype: Any) -> np.dtype[Any]:
    return dtype_of(function, x)[0] if dtype is None else as_numpy_dtype(dtype)


def _check_not_empty(x: Operand, axes: tuple[int, ...]) -> None:
    if not all(x.shape[at] for at in axes):
        raise PlanError(f"shape {x.shape} has no elements to choose from along {list(axes)}")


def _reduce(
    op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Call:
    x = as_operand(a)
    axes, kind = axes_of(axis, x.ndim), _result_dtype(getattr(np, op), x, dtype)
    options: dict[str, Any] = {"dtype": working_dtype(kind), "keepdims": keepdims}
    if op in ("max", "min"):
        _check_not_empty(x, axes)
        if kind.kind != "c":  # a rank's shard may be empty. Complex numbers are never cut here
            options["initial"] = identity(op, kind)
    reduce = partial(REDUCTIONS[op].ufunc.reduce, axis=axes, **options)
    factors = families.reduction(x.shape, axes, op, keepdims)
    return Call([x], factors, lambda _, array: reduce(array), [kind])


for _op in ("sum", "prod", "any", "all"):
    register(_op)(partial(_reduce, _op))
register("max", "amax")(partial(_reduce, "max"))
register("min", "amin")(partial(_reduce, "min"))


@register("mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Call:
    """Each rank divides its sum by the whole count, which is right for uneven shards too."""
    x = as_operand(a)
    axes, kind = axes_of(axis, x.ndim), _result_dtype(np.mean, x, dtype)
    count = math.prod(x.shape[at] for at in axes)

    def compute(_: Place, array: Array) -> Any:
        return array.sum(axes, working_dtype(kind), keepdims=keepdims) / count

    op = None if kind.kind in "biu" else "sum"  # parts that are rounded down do not add up
    return Call([x], families.reduction(x.shape, axes, op, keepdims), compute, [kind])


def _spread(
    function: Callable[..., Any],
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Call:
    x = as_operand(a)
    axes, kind = axes_of(axis, x.ndim), None if dtype is None else as_numpy_dtype(dtype)

    def compute(_: Place, array: Array) -> Any:
        if kind is None:
            return function(as_floats(array), axes, ddof=ddof, keepdims=keepdims)
        return function(array, axes, working_dtype(kind), ddof=ddof, keepdims=keepdims)

    factors = families.reduction(x.shape, axes, None, keepdims)
    return Call([x], factors, compute, dtype_of(partial(function, dtype=kind), x))


register("var")(partial(_spread, np.var))
register("std")(partial(_spread, np.std))


def log_sum_exp(array: Array, axes: tuple[int, ...]) -> Array:
    """Return log(sum(exp(array))) without overflow, keeping the dims."""
    top = array.max(axes, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        return np.asarray(top + np.log(np.exp(array - top).sum(axes, keepdims=True)))


@register("logsumexp")
def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Call:
    x = as_operand(a)
    axes = axes_of(axis, x.ndim)

    def compute(place: Place, array: Array) -> Array:
        return log_sum_exp(as_floats(array), axes).reshape(place.shape)

    factors = families.reduction(x.shape, axes, None, keepdims)
    return Call([x], factors, compute, [float_dtype(x.dtype)])


def _position(
    function: Callable[..., Any], a: Any, axis: Any = None, *, keepdims: bool = False
) -> Call:
    x = as_operand(a)
    axes = axes_of(None if axis is None else whole(axis, "axis"), x.ndim)
    _check_not_empty(x, axes)
    factors = families.reduction(x.shape, axes, None, keepdims)
    return Call([x], factors, lambda _, array: function(array, axis, keepdims=keepdims), [np.intp])


register("argmax")(partial(_position, np.argmax))
register("argmin")(partial(_position, np.argmin))


def _along(
    x: Operand, axis: Any, local: Callable[..., Any], dtype: Any, linear: tuple[Linear, ...] = ()
) -> Call:
    """Describe a function that keeps the shape. With no axis, numpy flattens the array first."""
    if axis is None:
        factors = families.replicated([x.shape], [(math.prod(x.shape),)], linear)
    else:
        factors = families.along([x.shape], [x.shape], [axis_of(axis, x.ndim)], linear)
    return Call([x], factors, lambda _, array: local(array, axis=axis), [dtype])


def _running(function: Callable[..., Any], a: Any, axis: Any = None, dtype: Any = None) -> Call:
    x = as_operand(a)
    kind = _result_dtype(function, x, dtype)
    linear = (Linear((0,)),) if function is np.cumsum else ()
    return _along(x, axis, partial(function, dtype=working_dtype(kind)), kind, linear)


register("cumsum")(partial(_running, np.cumsum))
register("cumprod")(partial(_running, np.cumprod))


def _sort(
    function: Callable[..., Any], a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None
) -> Call:
    """The sort is always stable, so that replicas agree on the order of equal elements."""
    x = as_operand(a)
    dtype = x.dtype if function is np.sort else np.intp
    return _along(x, axis, partial(function, kind="stable"), dtype)


register("sort")(partial(_sort, np.sort))
register("argsort")(partial(_sort, np.argsort))


@register("top_k", "topk")
def _top_k(a: Any, k: int, axis: int = -1, largest: bool = True) -> Call:
    """Give the values, best first, and their indices. Of equal values the earlier comes first."""
    x = as_operand(a)
    dim = axis_of(axis, x.ndim)
    if whole(k, "k", 0) > (length := x.shape[dim]):
        raise PlanError(f"k is {k}, and dim {dim} has only {length} element(s)")

    def compute(_: Place, array: Array) -> tuple[Array, Array]:
        if largest:
            order = length - 1 - np.flip(np.argsort(np.flip(array, dim), dim, "stable"), dim)
        else:
            order = np.argsort(array, dim, "stable")
        order = order.take(np.arange(k), dim)
        return np.take_along_axis(array, order, dim), order

    shape = (*x.shape[:dim], k, *x.shape[dim + 1 :])
    return Call([x], families.along([x.shape], [shape] * 2, [dim]), compute, [x.dtype, np.intp])
