"""Ops that pick elements: slices, splits, lookups, and the scatter that undoes a lookup."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from placements.errors import brief, whole
from placements.reductions import identity, working_dtype
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.factors import Dim, Linear
from planner.ops.families import MOVES, FactorList
from planner.ops.rule import Call, NoRuleError, Operand, Place, as_operand, axis_of, register

_ALL = slice(None)


def _sliced(made: FactorList, dim: Dim, length: int, window: range) -> Dim:
    return dim if window == range(length) else made.within(dim, window)


def _kept(place: Place, array: Array, dim: int, window: range) -> Array:
    """Return the part of a shard whose indices along a dim are in an ascending range."""
    if array.shape[dim] == place.operands[0].shape[dim]:
        return array[(*[_ALL] * dim, slice(window.start, window.stop, window.step))]
    held = place.indices(0, dim) - window.start
    wanted = (held >= 0) & (held < window.stop - window.start) & (held % window.step == 0)
    return array.compress(wanted, dim)


def _located(place: Place, dim: int, indices: Array) -> tuple[Array, Array]:
    """Return where indices into the first operand's dim are in its shard, and which are there."""
    length, held = place.operands[0].shape[dim], place.indices(0, dim)
    if (outside := (indices < -length) | (indices >= length)).any():
        raise PlanError(f"index {indices[outside][0]} is out of bounds for a dim of {length}")
    indices = indices.astype(np.intp) % max(length, 1)
    at = np.searchsorted(held, indices)
    there = np.append(held, -1)[at] == indices
    return np.where(there, at, 0), there


def _zero(array: Array) -> Array:
    return np.array(identity("sum", array.dtype)).astype(array.dtype)


def _taken(place: Place, array: Array, dim: int, indices: Array) -> Array:
    """Look up indices along a dim. Those that another rank holds give 0, so the results add up."""
    at, there = _located(place, dim, indices)
    if not array.shape[dim]:
        return np.full(array.shape[:dim] + at.shape + array.shape[dim + 1 :], _zero(array))
    there = there.reshape(there.shape + (1,) * (array.ndim - dim - 1))
    return np.where(there, array.take(at, dim), _zero(array))


def _spelt_out(key: Any, ndim: int) -> list[Any]:
    """Return the items of an index, with a slice for each dim that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    gaps = [at for at, item in enumerate(items) if item is ...]
    named = sum(item is not None and item is not ... for item in items)
    if len(gaps) > 1 or named > ndim:
        raise PlanError(f"the index {brief(key)} does not suit a tensor of {ndim} dim(s)")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[_ALL] * (ndim - named), *items[at + 1 :]]


@register("getitem", "slice")
def _getitem(a: Any, key: Any) -> Call:
    """`a[key]`, with numbers, slices, None and `...`, or with one array of indices."""
    x, made = as_operand(a), FactorList()
    items = _spelt_out(key, x.ndim)
    if any(isinstance(i, Operand | list | tuple | np.ndarray | bool | np.bool_) for i in items):
        return _by_array(x, items)
    dims: list[Dim] = []
    result: list[Dim] = []
    picks: list[int | range] = []
    for item in items:
        if item is None:
            result.append(())
        elif isinstance(item, slice):
            window = range(length := x.shape[len(dims)])[item] or range(0)
            dims.append(made.new(length, whole=window.step < 0))
            backwards = window.step < 0
            result.append(
                made.whole(len(window)) if backwards else _sliced(made, dims[-1], length, window)
            )
            picks.append(window)
        else:
            length = x.shape[len(dims)]
            if not -length <= whole(item, "an index") < length:
                raise PlanError(f"index {item} is out of bounds for a dim of {length}")
            dims.append(made.new(length, "sum", positional=True))
            picks.append(int(item))

    def compute(place: Place, array: Array) -> Array:
        for dim, pick in reversed(list(enumerate(picks))):
            if isinstance(pick, int):
                array = _taken(place, array, dim, np.array(pick))
            elif pick.step < 0:
                array = array.take(np.array(pick), dim)
            else:
                array = _kept(place, array, dim, pick)
        return array.reshape(place.shape)

    sums = any(isinstance(pick, int) for pick in picks)
    return Call([x], made.op([dims], [result], [Linear((0,))] if sums else MOVES), compute)


def _by_array(x: Operand, items: list[Any]) -> Call:
    others = [at for at, item in enumerate(items) if not (isinstance(item, slice) and item == _ALL)]
    if len(others) > 1 or as_operand(items[others[0]]).dtype.kind == "b":
        raise NoRuleError(
            "there is no rule for a mask, or for an array of indices beside other indices; use "
            "numpy.where for a mask, and index one dim at a time"
        )
    return _take(x, items[others[0]], others[0])


def _split(equal: bool, ary: Any, indices_or_sections: Any, axis: int = 0) -> Call:
    x, made = as_operand(ary), FactorList()
    length = x.shape[dim := axis_of(axis, x.ndim)]
    if np.ndim(indices_or_sections):
        ends = [0, *(whole(end, "a place to split at") for end in indices_or_sections), length]
    else:
        count = whole(indices_or_sections, "the number of sections", 1)
        if equal and length % count:
            raise PlanError(f"a dim of {length} has no {count} equal sections; see array_split")
        ends = [at * (length // count) + min(at, length % count) for at in range(count + 1)]
    windows = [range(length)[start:stop] or range(0) for start, stop in itertools.pairwise(ends)]
    dims = [made.new(each) for each in x.shape]
    results = [
        [*dims[:dim], _sliced(made, dims[dim], length, w), *dims[dim + 1 :]] for w in windows
    ]

    def compute(place: Place, array: Array) -> list[Array]:
        return [_kept(place, array, dim, window) for window in windows]

    return Call([x], made.op([dims], results, MOVES), compute, several=True)


register("split")(partial(_split, True))
register("array_split")(partial(_split, False))


@register("unstack")
def _unstack(x: Any, *, axis: int = 0) -> Call:
    a, made = as_operand(x), FactorList()
    dim = axis_of(axis, a.ndim)
    dims = [made.new(length, whole=at == dim) for at, length in enumerate(a.shape)]
    factors = made.op([dims], [dims[:dim] + dims[dim + 1 :]] * a.shape[dim], MOVES)
    return Call([a], factors, lambda _, array: list(np.moveaxis(array, dim, 0)), several=True)


def as_indices(value: Any) -> Operand:
    """Return an argument that must be a tensor of integers."""
    indices = as_operand(np.empty(0, np.intp) if isinstance(value, list) and not value else value)
    if indices.dtype.kind not in "iu":
        raise PlanError(f"indices must be integers, not {indices.dtype}")
    return indices


def _rows(table: Sequence[int], indices: Sequence[int], dim: int) -> tuple[Any, dict[str, Any]]:
    """Return the shape that `take` gives, and where its dims come from."""
    count = len(indices)
    before = {at: at for at in range(dim)}
    after = {at + count - 1: at for at in range(dim + 1, len(table))}
    return (*table[:dim], *indices, *table[dim + 1 :]), {
        "indexed": [dim],
        "from_table": before | after,
        "from_indices": {dim + at: at for at in range(count)},
    }


@register("take")
def _take(a: Any, indices: Any, axis: int | None = None) -> Call:
    x, picks = as_operand(a), as_indices(indices)
    if axis is None and x.ndim != 1:
        return _take_flat(x, picks)
    dim = axis_of(axis or 0, x.ndim)
    shape, how = _rows(x.shape, picks.shape, dim)
    factors = families.gather(x.shape, picks.shape, shape, **how)
    return Call([x, picks], factors, lambda place, array, own: _taken(place, array, dim, own))


def _take_flat(x: Operand, picks: Operand) -> Call:
    def compute(place: Place, array: Array, own: Array) -> Array:
        size = math.prod(x.shape)
        if (outside := (own < -size) | (own >= size)).any():
            raise PlanError(f"index {own[outside][0]} is out of bounds for {size} element(s)")
        if not array.size or not x.ndim:
            return np.full(own.shape, array if array.size else _zero(array))
        coordinates = np.unravel_index(own.astype(np.intp) % size, x.shape)
        at, there = zip(
            *[_located(place, *each) for each in enumerate(map(np.asarray, coordinates))]
        )
        return np.where(np.all(there, axis=0), array[at], _zero(array))

    same = {at: at for at in range(picks.ndim)}
    factors = families.gather(
        x.shape, picks.shape, picks.shape, indexed=range(x.ndim), from_table={}, from_indices=same
    )
    return Call([x, picks], factors, compute)


@register("embedding")
def _embedding(indices: Any, table: Any) -> Call:
    call = _take(table, indices, 0)
    op = call.factors  # the same, with the operands in the order of PyTorch and Paddle
    factors = replace(op, operands=op.operands[::-1], linear=(Linear((1,)),))

    def compute(place: Place, own: Array, rows: Array) -> Any:
        return call.compute(place._replace(operands=place.operands[::-1]), rows, own)

    return Call(call.operands[::-1], factors, compute, [call.operands[0].dtype])


@register("take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Call:
    x, picks, made = as_operand(arr), as_indices(indices), FactorList()
    dim = axis_of(axis, x.ndim)
    if picks.ndim != x.ndim:
        raise PlanError(f"shapes {x.shape} and {picks.shape} must have as many dims")
    batch = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    shape = families.broadcast_shape([batch, picks.shape])
    result = [made.new(length) for length in shape]
    table = list(families.stretched(batch, shape, result))
    table[dim] = made.new(x.shape[dim], "sum", positional=True)

    def compute(place: Place, array: Array, own: Array) -> Array:
        at, there = _located(place, dim, own)
        if not array.size:
            return np.full(place.shape, _zero(array))
        return np.where(there, np.take_along_axis(array, at, dim), _zero(array))

    operands = [table, families.stretched(picks.shape, shape, result)]
    return Call([x, picks], made.op(operands, [result], [Linear((0,))]), compute)


@register("scatter_add")
def _scatter_add(a: Any, indices: Any, updates: Any, axis: int = 0) -> Call:
    """A copy of `a` after `numpy.add.at` along an axis. `updates` has the shape that take gives."""
    x, picks, added = as_operand(a), as_indices(indices), as_operand(updates)
    dim = axis_of(axis, x.ndim)
    shape, how = _rows(x.shape, picks.shape, dim)
    if added.shape != shape or not np.can_cast(added.dtype, x.dtype, "same_kind"):
        raise PlanError(f"the updates must be {x.dtype}{list(shape)}, not {added}")

    def compute(place: Place, array: Array, own: Array, values: Array) -> Array:
        at, there = _located(place, dim, own)
        total = array.astype(working_dtype(array.dtype))
        before: Any = [_ALL] * dim
        np.add.at(total, (*before, at[there]), values[(*before, there)].astype(total.dtype))
        return total

    return Call(
        [x, picks, added], families.scatter_add(x.shape, picks.shape, shape, **how), compute
    )
