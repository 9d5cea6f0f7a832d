"""Ops that give the same elements another shape or order, or repeat them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placements.errors import brief, whole
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.families import MOVES, FactorList
from planner.ops.rule import Call, Operand, Place, as_operand, axes_of, axis_of, register


def _lengths(shape: Any, what: str, least: int = 0) -> tuple[int, ...]:
    return tuple(whole(length, what, least) for length in (shape if np.ndim(shape) else [shape]))


@register("reshape")
def _reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Call:
    x = as_operand(a)
    if order != "C":
        raise PlanError(f"the order must be 'C', not {brief(order)}; transpose before and after")
    to = _lengths(newshape if shape is None else shape, "the length of a dim", -1)
    if -1 in to:
        size, known = math.prod(x.shape), -math.prod(to)
        if to.count(-1) > 1 or not known or size % known:
            raise PlanError(f"cannot reshape {x.shape} to {to}: no one length can stand for -1")
        to = tuple(size // known if length == -1 else length for length in to)
    return Call([x], families.reshape(x.shape, to), lambda place, own: own.reshape(place.shape))


@register("ravel", "flatten")
def _ravel(a: Any, order: str = "C") -> Call:
    return _reshape(a, -1, order)


@register("squeeze")
def _squeeze(a: Any, axis: Any = None) -> Call:
    x = as_operand(a)
    ones = [at for at, length in enumerate(x.shape) if length == 1]
    if not set(axes := ones if axis is None else axes_of(axis, x.ndim)) <= set(ones):
        raise PlanError(f"only a dim of 1 can go, and axis {axis} of {x.shape} is not one")
    return _reshape(x, [length for at, length in enumerate(x.shape) if at not in axes])


@register("expand_dims")
def _expand_dims(a: Any, axis: Any) -> Call:
    x = as_operand(a)
    ndim, lengths = x.ndim + np.size(axis), iter(x.shape)
    axes = axes_of(np.ravel(axis), ndim)
    return _reshape(x, [1 if at in axes else next(lengths) for at in range(ndim)])


def _permuted(x: Operand, order: Sequence[int]) -> Call:
    return Call([x], families.transpose(x.shape, order), lambda _, own: own.transpose(order))


@register("transpose", "permute_dims")
def _transpose(a: Any, axes: Any = None) -> Call:
    x = as_operand(a)
    order = range(x.ndim)[::-1] if axes is None else axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise PlanError(f"axes {brief(axes)} must name each of the {x.ndim} dim(s) once")
    return _permuted(x, order)


@register("swapaxes")
def _swapaxes(a: Any, axis1: int, axis2: int) -> Call:
    x = as_operand(a)
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return _permuted(x, [{first: second, second: first}.get(at, at) for at in range(x.ndim)])


@register("moveaxis")
def _moveaxis(a: Any, source: Any, destination: Any) -> Call:
    x = as_operand(a)
    moved = dict(zip(axes_of(destination, x.ndim), axes_of(source, x.ndim), strict=True))
    others = (at for at in range(x.ndim) if at not in moved.values())
    return _permuted(x, [moved[at] if at in moved else next(others) for at in range(x.ndim)])


@register("broadcast_to")
def _broadcast_to(array: Any, shape: Any) -> Call:
    x = as_operand(array)
    factors = families.broadcast(x.shape, _lengths(shape, "the length of a dim"))
    return Call([x], factors, lambda place, own: np.broadcast_to(own, place.shape))


@register("tile")
def _tile(A: Any, reps: Any) -> Call:
    """Each dim of the result is a new factor, for the repeats, and then the operand's own."""
    x, made, counts = as_operand(A), FactorList(), _lengths(reps, "reps")
    dims = [made.new(length) for length in x.shape]
    padded, counts = [()] * (len(counts) - x.ndim) + dims, (1,) * (x.ndim - len(counts)) + counts
    result = [dim if count == 1 else made.new(count) + dim for count, dim in zip(counts, padded)]

    def compute(place: Place, array: Array) -> Array:
        own = (1,) * (len(result) - x.ndim) + array.shape
        return np.tile(array, [full // max(part, 1) for full, part in zip(place.shape, own)])

    factors = made.op([dims], [result], MOVES)
    return Call([x], factors, compute)


@register("flip")
def _flip(m: Any, axis: Any = None) -> Call:
    x = as_operand(m)
    axes = axes_of(axis, x.ndim)
    factors = families.along([x.shape], [x.shape], axes, MOVES)
    return Call([x], factors, lambda _, array: np.flip(array, axes))


@register("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Call:
    x = as_operand(a)
    totals = [0] * x.ndim
    if axis is None:
        rolled = list(range(x.ndim))
    else:
        for by, dim in np.broadcast(shift, axis):
            totals[axis_of(dim, x.ndim)] += whole(by, "shift")
        rolled = [at for at, by in enumerate(totals) if by % max(x.shape[at], 1)]

    def compute(_: Place, array: Array) -> Array:
        if axis is None:
            return np.roll(array, shift)
        return np.roll(array, [totals[at] for at in rolled], rolled) if rolled else array

    return Call([x], families.along([x.shape], [x.shape], rolled, MOVES), compute)
