"""Run a traced function on one rank's shards, with the layouts and moves of its plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

from planner.errors import PlanError
from planner.extras import load
from planner.graph.cuts import Cut
from planner.graph.description import Value
from planner.graph.plan import GraphPlan
from planner.interop.jax import jaxprs, specs
from planner.interop.jax.collectives import Rank
from planner.interop.jax.program import Described, FlatFunction, Program
from planner.interop.jax.tracing import instructions
from planner.steps.kinds import KINDS


def as_function(program: Program, described: Described, plan: GraphPlan) -> FlatFunction:
    """Return a plan of a program as one `shard_map`."""
    jax = load("jax")
    rank = Rank(described.axis_names, plan.graph.mesh.shape)
    shardings = [specs.sharding_of(None, program.mesh)] * len(program.constants)
    shardings += program.in_shardings

    def on_one_rank(*shards: Any) -> list[Any]:
        # The user's code has been traced. What it may not do is no concern of our own arithmetic.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            results = Runner(plan, rank).run_body(described.body, shards)
        return list(map(_as_weak_as, results, program.out_avals))

    on_shards = jax.shard_map(
        on_one_rank,
        mesh=program.mesh,
        in_specs=tuple(sharding.spec for sharding in shardings),
        out_specs=[sharding.spec for sharding in program.out_shardings],
        check_vma=False,  # JAX has no type for a shard that is an addend along an Auto axis
    )
    run = jax.custom_jvp(
        lambda *leaves: on_shards(*map(specs.typed, [*program.constants, *leaves], shardings))
    )
    # The plan has no trace of the function's custom derivatives or of stop_gradient. So a
    # derivative that is taken from outside is that of the function itself, laid out by XLA.
    run.defjvp(lambda primals, tangents: jax.jvp(program.as_written, primals, tangents))
    return cast(FlatFunction, run)


def _as_weak_as(array: Any, aval: Any) -> Any:
    """A result that is weakly typed under jit, as `step + 1` may be, must be so here too."""
    if load("jax").typeof(array).weak_type == aval.weak_type:
        return array
    convert = load("jax.lax").convert_element_type_p
    return convert.bind(array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)


class Runner:
    """One rank's arrays: for each value, its shard in each Cut that has been made so far."""

    def __init__(self, plan: GraphPlan, rank: Rank) -> None:
        self._plan, self._rank, self._lax = plan, rank, load("jax.lax")
        self._held: dict[int, dict[Cut, Any]] = {}

    def run_body(self, body: instructions.Body, arrays: Sequence[Any]) -> list[Any]:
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
            # JAX narrows a float64, for one, if only a part of the function had `enable_x64`.
            found = (jaxprs.stand_in_dtype(array.dtype), array.shape)
            planned = (value.dtype, cut.local_shape(value.shape, self._rank.sizes))
            if found != planned:
                raise PlanError(
                    f"{self._plan.graph.ops[op].name} gives {found[0]}{list(found[1])} on a rank, "
                    f"where {planned[0]}{list(planned[1])} was planned"
                )
            self._held[value.index] = {cut: array}

    def _read_each(self, ops: instructions.Ops) -> list[Any]:
        return [self._read(op)[0] for op in ops]

    def _write_each(self, ops: instructions.Ops, arrays: Sequence[Any]) -> None:
        for op, array in zip(ops, arrays, strict=True):
            self._write(op, [array])

    def _run(self, instruction: instructions.Instruction) -> None:
        match instruction:
            case instructions.Constant(op, array):
                self._write(op, [array])
            case instructions.Apply(op, compute, eqn):
                with jaxprs.context_of(eqn):
                    self._write(op, compute(self._read(op), self._plan.strategies[op], self._rank))
            case instructions.Barrier(ops):
                self._write_each(ops, self._lax.optimization_barrier(self._read_each(ops)))
            case instructions.Scan():
                self._scan(*instruction)
            case instructions.While(test, body, eqn):
                with jaxprs.source_of(eqn):
                    self._while(test, body)
            case instructions.Switch(index, branches, eqn):
                runs = [
                    functools.partial(self.run_body, body, self._read_each(body.entries))
                    for body in branches
                ]
                with jaxprs.source_of(eqn):
                    self._write_each(branches[0].exits, self._lax.switch(*self._read(index), runs))

    def _scan(
        self, body: instructions.Body, fixed: int, carries: int, options: dict[str, Any]
    ) -> None:
        arrays = self._read_each(body.entries)

        def once(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            made = self.run_body(body, [*arrays[:fixed], *carry, *rows])
            return made[:carries], made[carries:]

        first, stacks = arrays[fixed : fixed + carries], arrays[fixed + carries :]
        last, stacked = self._lax.scan(once, first, stacks, **options)
        self._write_each(body.exits, [*last, *stacked])

    def _while(self, test: instructions.Body, body: instructions.Body) -> None:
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
