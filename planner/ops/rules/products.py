"""einsum, and the products that are spellings of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np

from placements.errors import brief, whole
from placements.reductions import check_op, working_dtype
from placements.regions import Region, run_indices
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops import families
from planner.ops.equation import BROADCAST, Equation, matmul_subscripts, read_equation
from planner.ops.rule import Call, Place, as_operand, axes_of, register
from planner.ops.rules.elementwise import has_known_inf


def _squared(array: Array, term: str, region: Region) -> Array:
    """Cut the whole dims of a repeated index as its cut dim is, which lines up the diagonal."""
    for dim, index in enumerate(term):
        places = [at for at, other in enumerate(term) if other == index]
        cut = min(places, key=lambda at: array.shape[at])
        if array.shape[cut] < array.shape[dim]:
            array = array.take(run_indices(region[cut]), dim)
            region = (*region[:dim], region[cut], *region[dim + 1 :])
    return array


def local_einsum(equation: Equation, place: Place, *shards: Array) -> Any:
    """Return the einsum of one rank's shards."""
    wide, arrays = working_dtype(place.results[0].dtype), []
    for layout, term, shard in zip(place.operands, equation.terms, shards):
        stretched = tuple(dim for dim, index in enumerate(term) if index == BROADCAST)
        array = _squared(shard, term, layout.owned(place.rank))
        arrays.append(array.squeeze(stretched).astype(wide, copy=False))
    subscripts = f"{','.join(equation.terms).replace(BROADCAST, '')}->{equation.result}"
    return np.einsum(subscripts, *arrays, optimize=_may_regroup(equation, arrays))


def _may_regroup(equation: Equation, arrays: Sequence[Array]) -> bool:
    """Tell whether numpy may take its quick path, which adds before it multiplies where it can.

    With an inf that changes the answer: (2 - 1) * inf is inf, and 2 * inf - 1 * inf is NaN.
    """
    if len(arrays) == 1:
        return False
    summed = set(equation.lengths) - set(equation.result)
    if len(arrays) == 2 and all(summed <= set(term) for term in equation.terms):
        return True  # a matmul, in which nothing can be added first
    return not any(np.isinf(array).any() for array in arrays)


@register("einsum")
def einsum_call(subscripts: str, *tensors: Any, optimize: Any = None) -> Call:
    """Describe an einsum. `optimize` is accepted as numpy's, and changes nothing."""
    if not isinstance(subscripts, str):
        raise PlanError(f"the equation must be text such as 'ij,jk->ik', not {brief(subscripts)}")
    operands = [as_operand(tensor) for tensor in tensors]
    shapes = [operand.shape for operand in operands]
    equation = read_equation(subscripts, shapes)
    try:
        dtype = np.result_type(*[operand.dtype for operand in operands])
    except TypeError:
        names = ", ".join(dict.fromkeys(operand.dtype.name for operand in operands))
        raise PlanError(f"numpy has no common dtype for {names}; cast them to one") from None
    if len(equation.result) < len(equation.lengths):
        check_op("sum", dtype)
    terms = [[None if index == BROADCAST else index for index in term] for term in equation.terms]
    factors = families.contraction(terms, equation.result, shapes)
    if has_known_inf(operands):
        factors = replace(factors, linear=())
    return Call(operands, factors, partial(local_einsum, equation), [dtype])


@register("matmul")
def _matmul(x1: Any, x2: Any) -> Call:
    a, b = as_operand(x1), as_operand(x2)
    return einsum_call(matmul_subscripts(a.shape, b.shape), a, b)


@register("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Call:
    x, y = as_operand(a), as_operand(b)
    if not isinstance(axes, list | tuple):
        axes = range(-whole(axes, "axes", 0), 0), range(axes)
    first, second = (axes_of(own, each.ndim) for own, each in zip(axes, (x, y), strict=True))
    if [x.shape[at] for at in first] != [y.shape[at] for at in second]:
        raise PlanError(f"dims {first} of {x.shape} and {second} of {y.shape} differ in length")
    left, right = ascii_letters[: x.ndim], list(ascii_letters[x.ndim : x.ndim + y.ndim])
    for mine, theirs in zip(first, second):
        right[theirs] = left[mine]
    kept = [index for index in (*left, *right) if (index in left) != (index in right)]
    return einsum_call(f"{left},{''.join(right)}->{''.join(kept)}", x, y)


@register("dot")
def _dot(a: Any, b: Any) -> Call:
    x, y = as_operand(a), as_operand(b)
    return _tensordot(x, y, (-1, -min(2, y.ndim)) if x.ndim and y.ndim else 0)
