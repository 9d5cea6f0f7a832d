"""A computation as values and ops, with the layouts of its inputs and outputs pinned."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from placements import Layout, ProcessMesh
from placements.dtypes import as_dtype
from placements.errors import brief
from placements.reading import check_mesh
from planner.errors import PlanError
from planner.graph.cuts import Cut, cut_of
from planner.graph.strategies import Send, Strategy
from planner.ops import families
from planner.ops.factors import OpFactors


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a Graph. It is made `repeats` times in one step, as in the body of a loop."""

    index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    repeats: int = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Sends = Callable[[Strategy], Iterable[Send]]  # those of equal ops must compare and hash as equal


class Op(NamedTuple):
    """One op. An input is an op with no operand, and an output is one with no result."""

    name: str
    factors: OpFactors
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    pin: Cut | None = None
    site: Hashable = None
    like: int | None = None  # an earlier op that must be cut in the same way
    only: Strategy | None = None  # the one way in which it can run
    sends: Sends | None = None


_dtype = lru_cache(maxsize=64)(as_dtype)


class Graph:
    """Ops in the order in which they run, on one mesh. `plan_graph` chooses their layouts."""

    def __init__(self, mesh: ProcessMesh) -> None:
        check_mesh(mesh)
        self.mesh = mesh
        self.ops: list[Op] = []
        self.values: list[Value] = []
        self.makers: list[int] = []  # for each value, the op that makes it
        # Runs of ops that are one loop: what they read and make outside it lives throughout.
        self.loops: list[range] = []

    def input(self, layout: Layout, name: str = "input") -> Value:
        """Add a tensor that arrives in a layout."""
        factors = families.FactorList()
        dims = [factors.new(length) for length in layout.shape]
        made = self._value(layout.shape, layout.dtype, 1)
        pin = cut_of(layout, self.mesh, name)
        self.ops.append(Op(name, factors.op([], [dims]), (), (made,), pin))
        return made

    def output(self, value: Value, layout: Layout, name: str = "output") -> None:
        """Ask for a value in a layout."""
        self._check_own(value, name)
        if (layout.shape, layout.dtype) != (value.shape, value.dtype):
            raise PlanError(
                f"{name} is {value.dtype}{list(value.shape)}, and its layout is for "
                f"{layout.dtype}{list(layout.shape)}"
            )
        factors = families.FactorList()
        dims = [factors.new(length, "sum") for length in layout.shape]
        pin = cut_of(layout, self.mesh, name)
        self.ops.append(Op(name, factors.op([dims], []), (value,), (), pin))

    def add(
        self,
        name: str,
        factors: OpFactors,
        operands: Sequence[Value],
        *,
        dtypes: Sequence[Any] | None = None,
        repeats: int | None = None,
        site: Hashable = None,
        like: Value | None = None,
        only: Strategy | None = None,
        sends: Sends | None = None,
    ) -> tuple[Value, ...]:
        """Add an op, and return its results. By default they have the first operand's dtype.

        `repeats` is how often the results are made, by default as often as the operands. `site`
        is any label of the code that the op came from, and helps to find repeated layers. With
        `like`, the op is cut as the one that made that value, as the two ends of a loop must be.
        `only` pins its operands and results, and `sends` gives the collectives inside it.
        """
        for value in (*operands, *([like] if like else [])):
            self._check_own(value, name)
        if (shapes := tuple([value.shape for value in operands])) != factors.operand_shapes:
            raise PlanError(f"{name} takes shapes {factors.operand_shapes}, not {shapes}")
        if dtypes is None:
            dtypes = [operands[0].dtype if operands else "float32"] * len(factors.results)
        elif not isinstance(dtypes, list | tuple):
            dtypes = [dtypes] * len(factors.results)
        if len(dtypes) != len(factors.results):
            raise PlanError(f"{name} has {len(factors.results)} results, and {len(dtypes)} dtypes")
        if repeats is None:
            repeats = max([value.repeats for value in operands], default=1)
        if not isinstance(repeats, int) or repeats < 0:
            raise PlanError(f"repeats must be a whole number, not {brief(repeats)}")
        twin = None if like is None else self.makers[like.index]
        kinds = [_dtype(dtype) for dtype in dtypes]
        if twin is not None:
            other = self.ops[twin]
            theirs = [value.dtype for value in other.operands + other.results]
            if other.factors != factors or theirs != [value.dtype for value in operands] + kinds:
                raise PlanError(f"{name} cannot be cut like {other.name}: the ops differ")
        results = tuple([self._value(*pair, repeats) for pair in zip(factors.result_shapes, kinds)])
        self.ops.append(Op(name, factors, tuple(operands), results, None, site, twin, only, sends))
        return results

    def _value(self, shape: tuple[int, ...], dtype: np.dtype[Any], repeats: int) -> Value:
        self.values.append(Value(len(self.values), shape, dtype, repeats))
        self.makers.append(len(self.ops))
        return self.values[-1]

    def _check_own(self, value: Value, name: str) -> None:
        if not isinstance(value, Value) or value not in self.values[value.index : value.index + 1]:
            raise PlanError(f"{name} was given {brief(value)}, which is not a value of this graph")

    def readers(self) -> list[list[tuple[int, int]]]:
        """Return, for each value, the ops that read it and as which operand."""
        found: list[list[tuple[int, int]]] = [[] for _ in self.values]
        for at, op in enumerate(self.ops):
            for slot, value in enumerate(op.operands):
                found[value.index].append((at, slot))
        return found
