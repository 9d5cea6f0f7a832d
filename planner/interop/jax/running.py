"""Run a traced function on one rank's shards, with the layouts and moves of its plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from planner.extras import load
from planner.graph.cuts import Cut
from planner.graph.description import Value
from planner.graph.plan import GraphPlan
from planner.interop.jax import tracing
from planner.interop.jax.calls import Shards
from planner.interop.jax.collectives import Rank
from planner.steps.kinds import KINDS


class Runner:
    """One rank's arrays: for each value, its shard in each Cut that has been made so far."""

    def __init__(self, plan: GraphPlan, rank: Rank) -> None:
        self._plan, self._rank, self._lax = plan, rank, load("jax.lax")
        self._held: dict[int, dict[Cut, Any]] = {}

    def run_body(self, body: tracing.Body, arrays: Sequence[Any]) -> list[Any]:
        """Return the operands of a body's exits, given the results of its entries."""
        self._write_each(body.entries, arrays)
        for instruction in body.instructions:
            self._run(instruction)
        return self._read_each(body.exits)

    def _shard(self, value: Value, cut: Cut) -> Any:
        held = self._held[value.index]
        if cut not in held:
            move = next(move for move in self._plan.shared[value.index] if move.after == cut)
            held[cut] = self._rank.run(move, self._shard(value, move.before))
        return held[cut]

    def _read(self, op: int) -> list[Any]:
        wanted = list(zip(self._plan.graph.ops[op].operands, self._plan.strategies[op].operands))
        routes = {pair: self._plan.private.get((op, wanted.index(pair)), []) for pair in wanted}
        arrays = [self._shard(v, way[0].before if way else cut) for (v, cut), way in routes.items()]
        if any(not KINDS[move.kind].is_local for moves in routes.values() for move in moves):
            # These copies are meant to be short-lived, so XLA must not make them long before the
            # op's other operands, nor merge them with the same value's other copies. Its CPU
            # compiler merges across a barrier, but not across a test that only we know to be true.
            arrays = self._lax.optimization_barrier(arrays)
            jnp, always = load("jax.numpy"), self._rank.index((0,)) != -1 - op
            arrays = [
                jnp.where(always, array, jnp.zeros_like(array)) if moves else array
                for array, moves in zip(arrays, routes.values())
            ]
        made = {
            pair: functools.reduce(lambda shard, move: self._rank.run(move, shard), moves, array)
            for (pair, moves), array in zip(routes.items(), arrays)
        }
        return [made[pair] for pair in wanted]

    def _write(self, op: int, arrays: Sequence[Any]) -> None:
        values, cuts = self._plan.graph.ops[op].results, self._plan.strategies[op].results
        for value, cut, array in zip(values, cuts, arrays, strict=True):
            self._held[value.index] = {cut: array}

    def _read_each(self, ops: tracing.Ops) -> list[Any]:
        return [self._read(op)[0] for op in ops]

    def _write_each(self, ops: tracing.Ops, arrays: Sequence[Any]) -> None:
        for op, array in zip(ops, arrays, strict=True):
            self._write(op, [array])

    def _run(self, instruction: tracing.Instruction) -> None:
        match instruction:
            case tracing.Constant(op, array):
                self._write(op, [array])
            case tracing.Apply(op, call, rule, source):
                sources = load("jax.extend.source_info_util")
                with sources.user_context(source.traceback, name_stack=source.name_stack):
                    made = rule.run(
                        Shards(call, self._read(op), self._plan.strategies[op], self._rank)
                    )
                self._write(op, made if call.primitive.multiple_results else [made])
            case tracing.Barrier(ops):
                self._write_each(ops, self._lax.optimization_barrier(self._read_each(ops)))
            case tracing.Scan():
                self._scan(*instruction)
            case tracing.While(test, body):
                self._while(test, body)
            case tracing.Switch(index, branches):
                runs = [
                    functools.partial(self.run_body, body, self._read_each(body.entries))
                    for body in branches
                ]
                self._write_each(branches[0].exits, self._lax.switch(*self._read(index), runs))

    def _scan(self, body: tracing.Body, fixed: int, carries: int, options: dict[str, Any]) -> None:
        arrays = self._read_each(body.entries)

        def once(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            made = self.run_body(body, [*arrays[:fixed], *carry, *rows])
            return made[:carries], made[carries:]

        first, stacks = arrays[fixed : fixed + carries], arrays[fixed + carries :]
        last, stacked = self._lax.scan(once, first, stacks, **options)
        self._write_each(body.exits, [*last, *stacked])

    def _while(self, test: tracing.Body, body: tracing.Body) -> None:
        carries = len(body.exits)
        tested = self._read_each(test.entries[: len(test.entries) - carries])
        arrays = self._read_each(body.entries)
        fixed = arrays[: len(arrays) - carries]
        last = self._lax.while_loop(
            lambda carry: self.run_body(test, [*tested, *carry])[0],
            lambda carry: self.run_body(body, [*fixed, *carry]),
            arrays[len(fixed) :],
        )
        self._write_each(body.exits, last)
