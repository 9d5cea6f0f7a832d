"""The layers of neural networks that numpy has no name for."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from placements.dtypes import as_numpy_dtype
from placements.errors import whole
from placements.regions import run_indices
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.factors import Linear
from planner.ops.families import FactorList
from planner.ops.rule import Call, Place, as_operand, axes_of, axis_of, register
from planner.ops.rules.elementwise import as_floats, float_dtype
from planner.ops.rules.indexing import as_indices
from planner.ops.rules.reductions import log_sum_exp


def _log_softmax(array: Array, axes: tuple[int, ...]) -> Array:
    shifted = array - array.max(axes, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - log_sum_exp(shifted, axes))


def _softmax(logarithm: bool, x: Any, axis: Any = -1) -> Call:
    a = as_operand(x)
    axes = axes_of(axis, a.ndim)

    def compute(_: Place, array: Array) -> Any:
        logs = _log_softmax(as_floats(array), axes)
        return logs if logarithm else np.exp(logs)

    return Call([a], families.along([a.shape], [a.shape], axes), compute, [float_dtype(a.dtype)])


register("softmax")(partial(_softmax, False))
register("log_softmax")(partial(_softmax, True))


def _norm(
    centres: bool, x: Any, weight: Any = None, bias: Any = None, axis: int = -1, eps: float = 1e-5
) -> Call:
    """Normalise over the dims from `axis` on. The weight and bias have those dims, or are flat."""
    a, made = as_operand(x), FactorList()
    first = axis_of(axis, a.ndim)
    axes, shape = tuple(range(first, a.ndim)), a.shape[first:]
    given = [(np.multiply, weight), (np.add, bias)]
    steps = [(ufunc, as_operand(value)) for ufunc, value in given if value is not None]
    extras = [operand for _, operand in steps]
    for extra in extras:
        if extra.shape not in (shape, (math.prod(shape),)):
            raise PlanError(f"the weight and bias must have shape {shape}, not {extra.shape}")

    def compute(_: Place, array: Array, *own: Array) -> Any:
        array, count = as_floats(array), max(math.prod(shape), 1)
        if centres:
            array = array - array.sum(axes, keepdims=True) / count
        array = array / np.sqrt((array * array).sum(axes, keepdims=True) / count + eps)
        for (ufunc, _extra), values in zip(steps, own):
            array = ufunc(array, as_floats(values).reshape(shape))
        return array

    dims = [made.new(length, whole=at >= first) for at, length in enumerate(a.shape)]
    operands = [dims, *([made.whole(length) for length in extra.shape] for extra in extras)]
    return Call([a, *extras], made.op(operands, [dims]), compute, [float_dtype(a.dtype)])


register("layer_norm")(partial(_norm, True))
register("rms_norm")(partial(_norm, False))


@register("one_hot")
def _one_hot(indices: Any, num_classes: int, dtype: Any = "float32") -> Call:
    picks, made = as_indices(indices), FactorList()
    dims = [made.new(length) for length in picks.shape]
    classes = made.new(whole(num_classes, "num_classes", 0), positional=True)

    def compute(place: Place, own: Array) -> Any:
        return own[..., None] == run_indices(place.results[0].owned(place.rank)[-1])

    return Call([picks], made.op([dims], [[*dims, classes]]), compute, [as_numpy_dtype(dtype)])


@register("cross_entropy")
def _cross_entropy(logits: Any, labels: Any, axis: int = -1, ignore_index: int = -100) -> Call:
    """The loss of each example. `labels` has the shape of `logits` without the dim of classes."""
    x, picks, made = as_operand(logits), as_indices(labels), FactorList()
    count = x.shape[dim := axis_of(axis, x.ndim)]
    if picks.shape != (shape := x.shape[:dim] + x.shape[dim + 1 :]):
        raise PlanError(f"logits of {x.shape} need labels of shape {shape}, not {picks.shape}")

    def compute(_: Place, array: Array, own: Array) -> Array:
        own = own.astype(np.intp)
        counted = own != ignore_index
        if (outside := counted & ((own < 0) | (own >= count))).any():
            raise PlanError(f"label {own[outside][0]} is not one of {count} classes")
        at = np.expand_dims(np.where(counted, own, 0), dim)
        logs = np.take_along_axis(_log_softmax(as_floats(array), (dim,)), at, dim)
        return np.where(counted, -logs.squeeze(dim), 0)

    dims = [made.new(length, whole=at == dim) for at, length in enumerate(x.shape)]
    batch = dims[:dim] + dims[dim + 1 :]
    return Call([x, picks], made.op([dims, batch], [batch]), compute, [float_dtype(x.dtype)])


@register("attention")
def _attention(
    query: Any, key: Any, value: Any, *, causal: bool = False, scale: float | None = None
) -> Call:
    """`softmax(query @ key.T * scale) @ value` on the last two dims. The others broadcast.

    The queries may be cut, which is context parallelism. Each needs all the keys.
    """
    q, k, v = operands = [as_operand(each) for each in (query, key, value)]
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise PlanError(
            "the shapes must end in (queries, depth), (keys, depth) and (keys, width), "
            f"and are {q.shape}, {k.shape} and {v.shape}"
        )
    made, shape = FactorList(), families.broadcast_shape([each.shape[:-2] for each in operands])
    batch = [made.new(length) for length in shape]
    rows, depth = made.new(q.shape[-2], positional=causal), made.whole(q.shape[-1])
    keys, width = made.whole(k.shape[-2]), made.whole(v.shape[-1])
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)

    def compute(place: Place, *arrays: Array) -> Any:
        own_q, own_k, own_v = map(as_floats, arrays)
        scores = own_q @ own_k.swapaxes(-1, -2) * factor
        if causal:
            later = np.arange(k.shape[-2]) > place.indices(0, -2)[:, None]
            scores = np.where(later, -np.inf, scores)
        return np.exp(_log_softmax(scores, (scores.ndim - 1,))) @ own_v

    dims = [
        [*families.stretched(each.shape[:-2], shape, batch), *last]
        for each, last in zip(operands, [(rows, depth), (keys, depth), (keys, width)])
    ]
    flops = 2 * math.prod(shape) * q.shape[-2] * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    factors = made.op(dims, [[*batch, rows, width]], [Linear((2,))], flops)
    dtype = float_dtype(np.result_type(q.dtype, k.dtype, v.dtype))
    return Call(operands, factors, compute, [dtype])
