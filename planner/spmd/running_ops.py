"""Run an op on one rank's shards: reshard the operands, compute, and reshard the results."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.cost.custom import CustomCollective, declared
from planner.cost.topology import Topology
from planner.ops.addends import AddendError, on_totals
from planner.ops.inference import described, planned
from planner.ops.plan import OpPlan
from planner.ops.rule import Call, Operand
from planner.plan.value import Plan
from planner.program.jobs import full_layout_text
from planner.search.reshard import Ops, plan_reshard
from planner.spmd import world
from planner.spmd.agreement import Side
from planner.spmd.arguments import checksum_of
from planner.spmd.moving import among, own_shard, plan_side, plan_text
from planner.spmd.targets import own_placements
from planner.spmd.tasks import Work
from planner.spmd.team import Team

Shards = Sequence[Array | None]


def _text(value: Any) -> str:
    """Return text for an argument, which must be the same on every rank."""
    if isinstance(value, Operand) and value.layout:
        return full_layout_text(value.layout)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{list(value.shape)} with checksum {checksum_of(value):08x}"
    plain = numbers.Number | np.generic | np.dtype | str | slice | range | type | None
    return repr(value) if isinstance(value, plain) or value is ... else type(value).__name__


class Options(NamedTuple):
    """How an op is to be planned, as for `infer`, and the collectives that it may use."""

    ops: Ops = "any"
    topology: Topology | None = None
    max_memory: int | str | None = None
    collectives: Iterable[CustomCollective] = ()


class OpRun:
    """One call of an op, which the ranks of its tensors' meshes all make.

    The ranks agree twice: on the call before the operands move, and again after they compute. So a
    fault that only one rank meets, such as a bad index in its shard, is raised on all of them.

    `ends` are the layouts whose ranks take part. `wanted` gets the rule's Call, and returns the
    `dst` of `infer`. What it raises is raised on all ranks too.
    """

    def __init__(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        ends: Sequence[Layout],
        options: Options,
        wanted: Callable[[Call], Any],
    ) -> None:
        self._name, self._args, self._kwargs = name, args, kwargs
        self._options, self._wanted = options, wanted
        self._meshes = list(dict.fromkeys(end.mesh for end in ends))
        self._rank = world.started().rank

    @cached_property
    def call(self) -> Call:
        """The op, as its rule describes it."""
        return described(self._name, self._args, self._kwargs)

    @cached_property
    def plan(self) -> OpPlan:
        """The cheapest plan. It depends on no shard's values, so every rank can work it out."""
        return self._planned(self.call, own_placements(self._wanted(self.call), self._meshes[0]))

    @cached_property
    def _customs(self) -> Sequence[CustomCollective]:
        return declared(self._options.collectives)

    def shards(self) -> Shards:
        """Run the op, and return this rank's shard of each of the plan's layouts."""
        try:
            shards = self._attempt(lambda: self.plan)
        except AddendError:
            # Try again with the Partial operands reduced first. The results' layouts stay as
            # planned, since a rank outside the meshes has gone on with them.
            safe = self.call._replace(factors=on_totals(self.call.factors))
            shards = self._attempt(cache(lambda: self._planned(safe, self.plan.layouts)))
        return shards or [None] * len(self.plan.outputs)

    def _planned(self, call: Call, dst: Any) -> OpPlan:
        ops, topology, max_memory, _ = self._options
        return planned(self._name, call, dst, ops, topology, max_memory)

    def _attempt(self, plan_of: Callable[[], OpPlan]) -> Any:
        """Return the results' shards. If one rank's addend cannot be used, all raise that."""
        operands = among(self._meshes, self._name, lambda: self._move_operands(plan_of()))
        return among(self._meshes, self._name, lambda: self._compute(plan_of(), operands))

    def _move_operands(self, plan: OpPlan) -> Side:
        """Return this rank's side of the first agreement, whose body reshards the operands."""
        rank, kwargs = self._rank, self._kwargs
        shards = [
            own_shard(move.src, rank, operand.data) if rank in move.src.mesh else None
            for operand, move in zip(self.call.operands, plan.inputs)
        ]
        given = [*map(_text, self._args), *(f"{k}={_text(kwargs[k])}" for k in sorted(kwargs))]
        terms = f"{'; '.join(given)} to {'; '.join(map(full_layout_text, plan.layouts))}"
        return self._moving(terms, plan.inputs, shards)

    def _compute(self, plan: OpPlan, operands: Sequence[Array]) -> Side:
        """Compute, and return this rank's side of the second, whose body reshards the results."""
        results: Shards = [None] * len(plan.outputs)
        fault = None
        if self._rank in plan.outputs[0].src.mesh:
            try:
                results = plan.compute(self._rank, *operands)
            except AddendError as error:
                fault = str(error)
        side = self._moving("the results", plan.outputs, results)

        def body(team: Team) -> Any:
            if faults := [detail for detail in team.details if detail]:
                raise AddendError(faults[0])
            return side.body(team)

        return side._replace(body=body, detail=fault)

    def _moving(self, terms: str, moves: Sequence[Plan], shards: Shards) -> Side:
        """Return this rank's side of some reshards, which run one after another."""
        rank, customs = self._rank, self._customs
        if customs:
            ops, topology = self._options.ops, self._options.topology
            moves = [
                plan_reshard(move.src, move.dst, ops=ops, topology=topology, collectives=customs)
                for move in moves
            ]

        def body(team: Team) -> Work:
            moved = []
            for move, shard in zip(moves, shards):
                if move.steps and (rank in move.src.mesh or rank in move.dst.mesh):
                    shard = yield from plan_side(move, shard, None, customs).body(team)
                moved.append(shard)
            return moved

        terms += f", {', '.join(map(plan_text, moves))}"
        return Side(terms, body, None, [shard for shard in shards if shard is not None])
