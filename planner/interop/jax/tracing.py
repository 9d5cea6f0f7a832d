"""Turn a jaxpr into a Graph, and into the instructions that run it.

Calls are inlined. The body of a loop or a branch joins the same graph, and each value crosses its
border through an op that changes nothing. A loop's carry enters and leaves by two such ops that
are cut alike, so the body ends in the layout that it begins in.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements import PlacementError
from placements.dtypes import as_dtype
from planner.errors import PlanError
from planner.extras import load
from planner.graph.description import Graph, Value
from planner.interop.jax import jaxprs, rules
from planner.interop.jax.calls import Call, Rule
from planner.ops import families
from planner.ops.factors import OpFactors, Shape

# Instructions name ops by their numbers in the graph.
Ops = list[int]


class Constant(NamedTuple):
    """A number or an array that every rank has."""

    op: int
    array: Any


class Apply(NamedTuple):
    """One primitive."""

    op: int
    call: Call
    rule: Rule
    source: Any


class Barrier(NamedTuple):
    """Values that the compiler may not see through, as at the start of a recomputation."""

    ops: Ops


class Body(NamedTuple):
    """The inside of a loop or a branch, with the ops by which values enter and leave it."""

    entries: Ops
    instructions: list[Instruction]
    exits: Ops


class Scan(NamedTuple):
    """The entries are constants, carries and stacks; the exits are carries and stacks."""

    body: Body
    constants: int
    carries: int
    options: dict[str, Any]


class While(NamedTuple):
    """Both bodies' entries are constants and then the carries."""

    test: Body
    body: Body


class Switch(NamedTuple):
    """The branches' exits are cut alike, and the first branch's give the results."""

    chooser: int
    branches: list[Body]


Instruction = Constant | Apply | Barrier | Scan | While | Switch
_REPLICATED = Rule(lambda call: None, rules.run_whole)


@functools.lru_cache(maxsize=1024)
def _unchanged(shape: Shape, stacked: int | None = None) -> OpFactors:
    """Describe a value at a border. Operand (0) or result (1) may be a stack of the other."""
    made = families.FactorList()
    dims = [made.new(n, whole=stacked is not None and not at) for at, n in enumerate(shape)]
    return made.op([dims[stacked == 1 :]], [dims[stacked == 0 :]], families.MOVES)


@functools.lru_cache(maxsize=1024)
def _whole(shapes: tuple[Shape, ...], results: tuple[Shape, ...]) -> OpFactors:
    return families.replicated(shapes, results)


@functools.lru_cache(maxsize=64)
def stand_in_dtype(dtype: Any) -> np.dtype[Any]:
    """Return a dtype, or for one that layouts lack, such as a random key's, one of its size."""
    try:
        return as_dtype(dtype)
    except PlacementError:
        sizes = {8: "uint64", 16: "complex128"}
        return np.dtype(sizes.get(dtype.itemsize, "bool"))


class Tracer:
    """Adds jaxprs to a graph. `no_rule` collects the primitives that must run replicated."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.instructions: list[Instruction] = []
        self.no_rule: dict[str, int] = {}
        self.values: dict[Any, Value] = {}  # of each variable, when its jaxpr was last inlined
        self._repeats = 1
        self._literals: dict[int, Hashable] = {}
        self._fixed: set[int] = set()  # the values that depend on no input
        self._seen: dict[Hashable, Sequence[Value]] = {}
        self._factors: dict[Hashable, OpFactors | None] = {}
        self._literal_type = load("jax.extend.core").Literal

    def inline(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        """Add the equations of a jaxpr, and return its results."""
        jaxpr, consts = jaxprs.opened(closed)
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {var: self._constant(own, var.aval) for var, own in zip(jaxpr.constvars, consts)}

        def read(var: Any) -> Value:
            if not isinstance(var, self._literal_type):
                return values[var]
            made = self._constant(array := np.asarray(var.val, var.aval.dtype), var.aval)
            self._literals[made.index] = (array.dtype, array.shape, array.tobytes())
            return made

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, [read(var) for var in eqn.invars])
            values.update(zip(eqn.outvars, results))
        self.values |= values
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, array: Any, aval: Any) -> Value:
        self.instructions.append(Constant(len(self.graph.ops), array))
        factors, dtypes = _whole((), (aval.shape,)), [stand_in_dtype(aval.dtype)]
        (made,) = self.graph.add("constant", factors, [], dtypes=dtypes, repeats=self._repeats)
        self._fixed.add(made.index)
        return made

    def _equation(self, eqn: Any, operands: list[Value]) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in rules.UNCHANGING:
            return operands
        if name == "optimization_barrier":
            return self._barrier(operands)
        if (called := jaxprs.called(eqn)) is not None:
            is_recomputed = params.get("differentiated") and params.get("prevent_cse")
            return self.inline(called, self._barrier(operands) if is_recomputed else operands)
        if name in ("argmax", "argmin"):
            jax, aval = load("jax"), eqn.invars[0].aval
            how = (params["axes"][0], params["index_dtype"], name == "argmax")
            steps = jax.make_jaxpr(lambda array: rules.first_extreme(array, *how))
            return self.inline(steps(jax.ShapeDtypeStruct(aval.shape, aval.dtype)), operands)
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "while":
            return self._while(params, operands)
        if name == "cond" and not params.get("branches_platforms"):
            return self._switch(params["branches"], operands)
        return self._primitive(eqn, operands)

    def _primitive(self, eqn: Any, operands: list[Value]) -> Sequence[Value]:
        name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
        if name == "shard_map" or any(type(aval).__name__ != "ShapedArray" for aval in avals):
            raise PlanError(
                f"{jaxprs.place_text(eqn)}: cannot plan through {name}, which does not work on "
                "whole, unchanging arrays; keep it outside the function"
            )
        shapes = tuple([value.shape for value in operands])
        dtypes = tuple([var.aval.dtype for var in eqn.invars])
        call = Call(eqn.primitive, eqn.params, shapes, dtypes, tuple([a.shape for a in avals]))
        kind = (name, tuple(eqn.params.items()), shapes, dtypes)
        # XLA computes equal expressions once, so the plan must not pay for them twice.
        expression = (kind, *[self._literals.get(value.index, value.index) for value in operands])
        rule = rules.RULES.get(name, _REPLICATED)
        if rule is not _REPLICATED and expression in self._seen:
            return self._seen[expression]
        if rule is not _REPLICATED and kind not in self._factors:
            self._factors[kind] = rules.factors_of(call, avals[0].dtype)
        if rule is _REPLICATED or (factors := self._factors[kind]) is None:
            rule, factors = _REPLICATED, _whole(shapes, call.result_shapes)
            self.no_rule[name] = self.no_rule.get(name, 0) + 1
        self.instructions.append(Apply(len(self.graph.ops), call, rule, eqn.source_info))
        results = self.graph.add(
            name,
            factors,
            operands,
            dtypes=[stand_in_dtype(aval.dtype) for aval in avals],
            repeats=self._repeats,
            site=jaxprs.call_stack(eqn),
        )
        if all(value.index in self._fixed for value in operands):
            self._fixed.update([value.index for value in results])  # free to make again
        elif rule is not _REPLICATED:
            self._seen[expression] = results
        return results

    def _cross(
        self,
        value: Value,
        repeats: int,
        like: Value | None = None,
        factors: OpFactors | None = None,
    ) -> Value:
        factors = factors or _unchanged(value.shape)
        name = self.graph.ops[self.graph.makers[value.index]].name
        return self.graph.add(name, factors, [value], repeats=repeats, like=like)[0]

    def _ops(self, values: Sequence[Value]) -> Ops:
        return [self.graph.makers[value.index] for value in values]

    def _barrier(self, operands: list[Value]) -> list[Value]:
        results = [self._cross(value, self._repeats) for value in operands]
        self.instructions.append(Barrier(self._ops(results)))
        return results

    def _inside(
        self, jaxpr: Any, entries: list[Value], repeats: int
    ) -> tuple[list[Instruction], list[Value]]:
        outer = self.instructions, self._repeats
        self.instructions, self._repeats = [], repeats
        results = self.inline(jaxpr, entries)
        instructions = self.instructions
        self.instructions, self._repeats = outer
        return instructions, results

    def _scan(self, eqn: Any, operands: list[Value]) -> list[Value]:
        start, outer, length = len(self.graph.ops), self._repeats, int(eqn.params["length"])
        constants, carries = jaxprs.scan_counts(eqn)
        inner, first_stack = outer * length, constants + carries
        entries = [self._cross(value, inner) for value in operands[:first_stack]]
        for stack in operands[first_stack:]:
            entries.append(self._cross(stack, inner, factors=_unchanged(stack.shape, 0)))
        instructions, made = self._inside(eqn.params["jaxpr"], entries, inner)
        exits = [self._cross(a, outer, b) for a, b in zip(made[:carries], entries[constants:])]
        for row in made[carries:]:
            exits.append(self._cross(row, outer, factors=_unchanged((length, *row.shape), 1)))
        body = Body(self._ops(entries), instructions, self._ops(exits))
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        self.instructions.append(Scan(body, constants, carries, options))
        self.graph.loops.append(range(start, len(self.graph.ops)))
        return exits

    def _pin_whole(self, value: Value, repeats: int) -> Value:
        """Have every rank hold a value that steers control flow, so that all go the same way."""
        return self._cross(value, repeats, factors=_whole((value.shape,), (value.shape,)))

    def _while(self, params: dict[str, Any], operands: list[Value]) -> list[Value]:
        """Nobody knows how often the body runs, so it is priced as running once."""
        if (plain := jaxprs.with_one_test(params)) is not None:
            return self.inline(plain, operands)
        start, repeats = len(self.graph.ops), self._repeats
        tested, first_carry = (
            params["cond_nconsts"],
            params["cond_nconsts"] + params["body_nconsts"],
        )
        entries = [self._cross(value, repeats) for value in operands[tested:]]
        carries = entries[first_carry - tested :]
        seen = [self._cross(value, repeats) for value in operands[:tested]]
        seen += [self._cross(a, repeats, b) for a, b in zip(operands[first_carry:], carries)]
        instructions, (goes_on,) = self._inside(params["cond_jaxpr"], seen, repeats)
        test = Body(self._ops(seen), instructions, self._ops([self._pin_whole(goes_on, repeats)]))
        instructions, made = self._inside(params["body_jaxpr"], entries, repeats)
        exits = [self._cross(a, repeats, b) for a, b in zip(made, carries)]
        self.instructions.append(
            While(test, Body(self._ops(entries), instructions, self._ops(exits)))
        )
        self.graph.loops.append(range(start, len(self.graph.ops)))
        return exits

    def _switch(self, branches: Sequence[Any], operands: list[Value]) -> list[Value]:
        """Every branch is priced as if it ran."""
        start, repeats = len(self.graph.ops), self._repeats
        index = self._pin_whole(operands[0], repeats)
        bodies: list[Body] = []
        results: list[Value] = []
        for branch in branches:
            entries = [self._cross(value, repeats) for value in operands[1:]]
            instructions, made = self._inside(branch, entries, repeats)
            likes: Sequence[Value | None] = results or [None] * len(made)
            exits = [self._cross(value, repeats, like) for value, like in zip(made, likes)]
            bodies.append(Body(self._ops(entries), instructions, self._ops(exits)))
            results = results or exits
        self.instructions.append(Switch(self._ops([index])[0], bodies))
        self.graph.loops.append(range(start, len(self.graph.ops)))
        return results
