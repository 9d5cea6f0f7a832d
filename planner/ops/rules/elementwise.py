"""Ops on each element: numpy's ufuncs, `where`, casts and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from placements.dtypes import as_numpy_dtype
from placements.reductions import REDUCTIONS
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.addends import are_finite
from planner.ops.factors import ANY_PARTIAL, Linear
from planner.ops.rule import Call, Place, as_operand, dtype_of, is_scalar, register, widened

# The arguments in which each ufunc lets a Partial pass. Any other needs its operands reduced.
_LINEAR = {
    "add": [Linear((0, 1))],
    "subtract": [Linear((0, 1))],
    "negative": [Linear((0,))],
    "conjugate": [Linear((0,))],
    "positive": [Linear((0,), ANY_PARTIAL)],
    "multiply": [Linear((0,)), Linear((1,))],
    "divide": [Linear((0,))],
    "maximum": [Linear((0, 1), ("max",))],
    "minimum": [Linear((0, 1), ("min",))],
    "logical_or": [Linear((0, 1), ("any",))],
    "logical_and": [Linear((0, 1), ("all",))],
}


def passes_with(ops: Sequence[str], constants: Sequence[Any]) -> tuple[str, ...]:
    """Return the Partials that still pass when every rank puts the same constants into its addend.

    In `x + 1`, the addends of a sum would gain 1 each, which is wrong. Their average gains just 1.
    """
    harmless = {"sum": 0, "prod": 1}
    if not are_finite(np.asarray(constant, complex) for constant in constants):
        ops = [op for op in ops if op != "avg"]  # `OpPlan.compute` could not vouch for it
    return tuple(
        op
        for op in ops
        if not REDUCTIONS[op].accumulates or all(np.all(c == harmless[op]) for c in constants)
    )


def known_values(args: Sequence[Any]) -> list[Any]:
    """Return the numbers and plain arrays among some arguments, whose values a rule can see."""
    operands = [as_operand(arg) for arg in args if not is_scalar(arg)]
    return [*filter(is_scalar, args), *(each.data for each in operands if each.layout is None)]


def has_known_inf(factors: Sequence[Any]) -> bool:
    """Tell whether a product must not let a Partial pass, since an addend of 0 would give NaN."""
    values = known_values(factors)
    return any(np.isinf(value).any() for value in values if not isinstance(value, int))


def on_elements(
    function: Callable[..., Any], args: Sequence[Any], linear: Sequence[Linear] = ()
) -> Call:
    """Describe an elementwise function. Numbers stay as they are, to promote as in numpy."""
    places = [at for at, arg in enumerate(args) if not (arg is None or is_scalar(arg))]
    operands = [as_operand(args[at]) for at in places]
    constants = [None if at in places else arg for at, arg in enumerate(args)]

    def on_arrays(*arrays: Array) -> Any:
        given = dict(zip(places, arrays))
        return function(*[given.get(at, constant) for at, constant in enumerate(constants)])

    groups = [
        Linear(
            tuple(places.index(at) for at in group if at in places),
            passes_with(ops, [args[at] for at in group if at not in places]),
        )
        for group, ops in linear
    ]
    dtypes = dtype_of(on_arrays, *operands)
    factors = families.elementwise([each.shape for each in operands], groups, len(dtypes))
    return Call(operands, factors, lambda _, *arrays: on_arrays(*arrays), dtypes)


def _ufunc(ufunc: np.ufunc, *args: Any, dtype: Any = None) -> Call:
    if len(args) != ufunc.nin:
        raise PlanError(f"it takes {ufunc.nin} operand(s) and no `out`, and got {len(args)}")
    options = {} if dtype is None else {"dtype": as_numpy_dtype(dtype)}
    linear = _LINEAR.get(ufunc.__name__, ())
    if ufunc is np.multiply and has_known_inf(args):
        linear = ()
    if ufunc is np.divide and any(np.any(divisor == 0) for divisor in known_values(args[1:])):
        linear = ()
    return on_elements(partial(ufunc, **options), args, linear)


for _name, _value in vars(np).items():
    if isinstance(_value, np.ufunc) and _value.signature is None:
        register(_name)(partial(_ufunc, _value))


@register("where")
def _where(condition: Any, x: Any, y: Any) -> Call:
    return on_elements(np.where, [condition, x, y], [Linear((1, 2), ANY_PARTIAL)])


@register("clip")
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Call:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return on_elements(np.clip, [a, low, high])


@register("astype")
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Call:
    wanted = as_numpy_dtype(dtype)
    return on_elements(lambda array: array.astype(wanted), [x], families.MOVES)


@register("copy")
def _copy(a: Any) -> Call:
    return on_elements(np.copy, [a], families.MOVES)


@register("round", "around")
def _round(a: Any, decimals: int = 0) -> Call:
    return on_elements(partial(np.round, decimals=decimals), [a])


@register("relu")
def _relu(x: Any) -> Call:
    return on_elements(lambda array: np.maximum(array, array.dtype.type(0)), [x])


def float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a smooth function's result: float64 for integers, as numpy's mean."""
    return np.dtype(float) if dtype.kind in "biu" else dtype


def as_floats(array: Array) -> Array:
    """Return an array in the float type that such a function is worked out in."""
    return widened(array.astype(float_dtype(array.dtype), copy=False))


def _activation(function: Callable[[Array], Any], x: Any) -> Call:
    return on_elements(lambda a: function(as_floats(a)).astype(float_dtype(a.dtype)), [x])


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


register("sigmoid")(partial(_activation, _sigmoid))
register("silu")(partial(_activation, lambda x: x * _sigmoid(x)))


@register("gelu")
def _gelu(x: Any, approximate: bool = False) -> Call:
    if approximate:
        scale = math.sqrt(2 / math.pi)
        return _activation(lambda a: a * (1 + np.tanh(scale * (a + 0.044715 * a**3))) / 2, x)
    erfc = np.vectorize(math.erfc, otypes=[float])
    return _activation(lambda a: a * erfc(-a / math.sqrt(2)) / 2, x)


def _triangle(keep: Callable[[Array, Array], Array], m: Any, k: int = 0) -> Call:
    x = as_operand(m)
    if x.ndim < 2:
        raise PlanError(f"it needs at least 2 dims, and shape {x.shape} has {x.ndim}")

    def compute(place: Place, array: Array) -> Array:
        rows, columns = place.indices(0, -2), place.indices(0, -1)
        return np.where(keep(columns, rows[:, None] + k), array, array.dtype.type(0))

    op = families.elementwise([x.shape], [Linear((0,))])
    last = [factor._replace(positional=True) for factor in op.factors[-2:]]
    return Call([x], replace(op, factors=(*op.factors[:-2], *last)), compute)


register("triu")(partial(_triangle, np.greater_equal))
register("tril")(partial(_triangle, np.less_equal))
