"""What a rule is given and what it returns, and the registry of rules."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from placements import Layout
from placements.dtypes import as_dtype
from placements.errors import brief, whole
from placements.reductions import working_dtype
from placements.regions import Shape, run_indices
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.ops.factors import OpFactors


class NoRuleError(PlanError, TypeError):
    """An op has no rule. It is a TypeError too, which is what numpy raises in that case."""


@dataclass(frozen=True, eq=False)
class Operand:
    """An array argument, as a rule sees it.

    One that was a plain array or a list has no `layout`: every rank has all of `data`.
    """

    shape: Shape
    dtype: np.dtype[Any]
    layout: Layout | None = None
    data: Array | None = None

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Place(NamedTuple):
    """Which parts of an op's operands and results one rank has."""

    rank: int
    operands: Sequence[Layout]
    results: Sequence[Layout]

    @property
    def shape(self) -> Shape:
        """The shape of this rank's shard of the first result."""
        return self.results[0].local_shape(self.rank)

    def indices(self, operand: int, dim: int) -> Array:
        """Return the indices of an operand's dim that this rank holds, in ascending order."""
        return run_indices(self.operands[operand].owned(self.rank)[dim])


class Call(NamedTuple):
    """One call of an op, as its rule describes it.

    `compute(place, *shards)` gives a rank's result, or a sequence of them if `several`. `dtypes`
    has one for each result; by default all have the first operand's.
    """

    operands: Sequence[Operand]
    factors: OpFactors
    compute: Callable[..., Any]
    dtypes: Sequence[Any] = ()
    several: bool = False  # the op returns a sequence, even one of a single result


Rule = Callable[..., Call]
RULES: dict[str, Rule] = {}
_AnyRule = TypeVar("_AnyRule", bound=Rule)


def register(*names: str, replace: bool = False) -> Callable[[_AnyRule], _AnyRule]:
    """Return a decorator that makes a function the rule for the ops of these names.

    The function gets the op's arguments, with an `Operand` for each tensor, and returns a `Call`.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise PlanError("register takes the op's name, as in @register('softplus')")

    def add(rule: _AnyRule) -> _AnyRule:
        if not replace and (taken := [name for name in names if name in RULES]):
            raise PlanError(f"{taken[0]!r} has a rule; pass replace=True to put yours in its place")
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return add


def as_operand(value: Any) -> Operand:
    """Return an argument that must be a tensor: an Operand, or else a plain array or a list."""
    if isinstance(value, Operand):
        return value
    data = np.asarray(value)
    if data.dtype.kind not in "biufcV" or hasattr(value, "mask"):
        raise PlanError(f"expected a tensor or a plain array of numbers, not {brief(value)}")
    dtype = as_dtype(data.dtype)
    return Operand(data.shape, dtype, None, data.astype(dtype, copy=False))


def is_scalar(value: object) -> bool:
    """Tell whether an argument is a number, which numpy's rules of promotion treat apart."""
    return isinstance(value, numbers.Number | np.generic)


def axis_of(axis: Any, ndim: int) -> int:
    """Return numpy's `axis` argument as a dim counted from the front."""
    if not -ndim <= (found := whole(axis, "axis")) < ndim:
        raise PlanError(f"axis {found} is out of bounds for a tensor of {ndim} dim(s)")
    return found % ndim


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The same for one axis, several, or None for all."""
    if axis is None:
        return tuple(range(ndim))
    found = tuple(axis_of(each, ndim) for each in (axis if np.ndim(axis) else [axis]))
    if len(set(found)) < len(found):
        raise PlanError(f"axis {brief(axis)} names a dim twice")
    return found


def dtype_of(function: Callable[..., Any], *operands: Operand) -> list[np.dtype[Any]]:
    """Return the dtype of each result of a numpy function, by trying it on one element of each."""
    with np.errstate(all="ignore"):
        got = function(*[np.ones((1,) * operand.ndim, operand.dtype) for operand in operands])
    return [np.asarray(each).dtype for each in (got if isinstance(got, tuple) else [got])]


def widened(array: Array) -> Array:
    """Return an array in float32 if it is a narrower float, to add up without overflow."""
    return array.astype(working_dtype(array.dtype), copy=False)
