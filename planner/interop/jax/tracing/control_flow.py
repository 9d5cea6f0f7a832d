"""Add loops, branches and barriers to a graph.

The body of a loop or a branch joins the same graph, and each value crosses its border through an
op that changes nothing. A loop's carry enters and leaves by two such ops that are cut alike, so
the body ends in the layout that it begins in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from placements.regions import Shape
from planner.graph.description import Value
from planner.interop.jax import jaxprs
from planner.interop.jax.halos.patchwork import Traced
from planner.interop.jax.tracing.builder import Builder, all_whole, holding
from planner.interop.jax.tracing.instructions import Barrier, Body, Ops, Scan, Switch, While
from planner.ops import families
from planner.ops.factors import OpFactors


@functools.lru_cache(maxsize=1024)
def _unchanged(shape: Shape) -> OpFactors:
    """Describe a value at a border."""
    made = families.FactorList()
    dims = [made.new(length) for length in shape]
    return made.op([dims], [dims], families.MOVES)


@functools.lru_cache(maxsize=1024)
def _row_of(stack: Shape, *, is_read: bool) -> OpFactors:
    """Describe reading one row of a stack at a scan's border, or else writing one."""
    made = families.FactorList()
    dims = [made.new(length, whole=dim == 0) for dim, length in enumerate(stack)]
    operand, result = (dims, dims[1:]) if is_read else (dims[1:], dims)
    return made.op([operand], [result], families.MOVES)


class Crossing(NamedTuple):
    """An array that has crossed a border, with the value that holds it there."""

    value: Value
    shape: Shape
    ranks: Shape


class ControlFlow:
    """Adds the equations that have bodies. `inline` adds one jaxpr, and returns its results."""

    def __init__(
        self, builder: Builder, inline: Callable[[Any, Sequence[Traced]], list[Traced]]
    ) -> None:
        self._builder, self._graph, self._inline = builder, builder.graph, inline

    def _border(self, value: Value, factors: OpFactors, repeats: int, like: Value | None) -> Value:
        name = self._graph.ops[self._graph.makers[value.index]].name
        return self._graph.add(name, factors, [value], repeats=repeats, like=like)[0]

    def _cross(self, value: Value, traced: Traced, repeats: int) -> Crossing:
        """Take across a border the value that holds an array."""
        made = self._border(value, _unchanged(value.shape), repeats, None)
        return Crossing(made, traced.shape, _ranks(traced))

    def _cross_like(self, value: Value, like: Crossing, repeats: int) -> Crossing:
        return like._replace(
            value=self._border(value, _unchanged(value.shape), repeats, like.value)
        )

    def _enter(self, arrays: Sequence[Traced], repeats: int) -> list[Crossing]:
        values = [self._builder.stored(traced) for traced in arrays]
        return [self._cross(value, traced, repeats) for value, traced in zip(values, arrays)]

    def _ops(self, crossings: Sequence[Crossing]) -> Ops:
        return [self._graph.makers[crossing.value.index] for crossing in crossings]

    def _body(
        self,
        eqn: Any,
        jaxpr: Any,
        entries: list[Crossing],
        repeats: int,
        likes: Sequence[Crossing] = (),
    ) -> tuple[list[Any], list[Traced], list[Value]]:
        """Add a body. Return its instructions, its results, and the values that hold those.

        The first results are put in the frames of `likes`.
        """
        builder = self._builder
        outer = builder.instructions, builder.repeats
        builder.instructions, builder.repeats = [], repeats
        results = self._inline(jaxpr, _arrays(entries, eqn))
        values = [builder.fit(a, b.value.shape, b.ranks, eqn) for a, b in zip(results, likes)]
        values += map(builder.stored, results[len(likes) :])
        instructions = builder.instructions
        builder.instructions, builder.repeats = outer
        return instructions, results, values

    def barrier(self, eqn: Any, operands: list[Traced]) -> list[Traced]:
        """Add values that the compiler may not see through."""
        crossings = self._enter(operands, self._builder.repeats)
        self._builder.instructions.append(Barrier(self._ops(crossings)))
        return _arrays(crossings, eqn)

    def scan(self, eqn: Any, operands: list[Traced]) -> list[Traced]:
        """Add a loop of known length."""
        builder, length = self._builder, int(eqn.params["length"])
        constants, carries = jaxprs.scan_counts(eqn)
        outer, inner, first_stack = builder.repeats, builder.repeats * length, constants + carries
        values = [builder.stored(traced) for traced in operands[:first_stack]]
        for stack in operands[first_stack:]:
            frame = stack.shape if isinstance(stack, Value) else (length, *stack.frame[1:])
            values.append(builder.fit(stack, frame))
        start = len(self._graph.ops)
        entries = [self._cross(*pair, inner) for pair in zip(values[:first_stack], operands)]
        for value, stack in zip(values[first_stack:], operands[first_stack:]):
            row = self._border(value, _row_of(value.shape, is_read=True), inner, None)
            entries.append(Crossing(row, stack.shape[1:], _ranks(stack)[1:]))
        carried = entries[constants:first_stack]
        instructions, made, values = self._body(eqn, eqn.params["jaxpr"], entries, inner, carried)
        exits = [self._cross_like(value, like, outer) for value, like in zip(values, carried)]
        for value, traced in zip(values[carries:], made[carries:]):
            rows = self._border(value, _row_of((length, *value.shape), is_read=False), outer, None)
            exits.append(Crossing(rows, (length, *traced.shape), (1, *_ranks(traced))))
        body = Body(self._ops(entries), instructions, self._ops(exits))
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        builder.instructions.append(Scan(body, constants, carries, options))
        self._graph.loops.append(range(start, len(self._graph.ops)))
        return _arrays(exits, eqn)

    def _pin_whole(self, scalar: Value) -> int:
        """Have every rank hold a value that steers control flow, so that all go the same way."""
        pinned = self._border(scalar, all_whole(((),), ((),)), self._builder.repeats, None)
        return self._graph.makers[pinned.index]

    def while_loop(self, eqn: Any, operands: list[Traced]) -> list[Traced]:
        """Add a loop of unknown length. It is priced as running once."""
        params, repeats = eqn.params, self._builder.repeats
        values = [self._builder.stored(traced) for traced in operands]
        start, tested = len(self._graph.ops), params["cond_nconsts"]
        first_carry = tested + params["body_nconsts"]
        entries = self._enter(operands[tested:], repeats)
        carries = entries[first_carry - tested :]
        seen = self._enter(operands[:tested], repeats)
        seen += [self._cross_like(a, b, repeats) for a, b in zip(values[first_carry:], carries)]
        instructions, _, (goes_on,) = self._body(eqn, params["cond_jaxpr"], seen, repeats)
        test = Body(self._ops(seen), instructions, [self._pin_whole(goes_on)])
        instructions, _, values = self._body(eqn, params["body_jaxpr"], entries, repeats, carries)
        exits = [self._cross_like(value, like, repeats) for value, like in zip(values, carries)]
        body = Body(self._ops(entries), instructions, self._ops(exits))
        self._builder.instructions.append(While(test, body, eqn))
        self._graph.loops.append(range(start, len(self._graph.ops)))
        return _arrays(exits, eqn)

    def switch(self, eqn: Any, operands: list[Traced]) -> list[Traced]:
        """Add a `cond`. Every branch is priced as if it ran."""
        index, *_ = [self._builder.stored(traced) for traced in operands]
        start, repeats = len(self._graph.ops), self._builder.repeats
        chooser = self._pin_whole(index)
        bodies: list[Body] = []
        first: list[Crossing] = []
        for branch in eqn.params["branches"]:
            entries = self._enter(operands[1:], repeats)
            instructions, made, values = self._body(eqn, branch, entries, repeats, first)
            if first:
                exits = [self._cross_like(a, b, repeats) for a, b in zip(values, first)]
            else:
                exits = first = [self._cross(a, b, repeats) for a, b in zip(values, made)]
            bodies.append(Body(self._ops(entries), instructions, self._ops(exits)))
        self._builder.instructions.append(Switch(chooser, bodies, eqn))
        self._graph.loops.append(range(start, len(self._graph.ops)))
        return _arrays(first, eqn)


def _ranks(traced: Traced) -> Shape:
    return (1,) * len(traced.shape) if isinstance(traced, Value) else traced.ranks


def _arrays(crossings: Sequence[Crossing], eqn: Any) -> list[Traced]:
    return [holding(*crossing, eqn) for crossing in crossings]
