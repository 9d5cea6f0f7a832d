"""Run an op on one rank's shards: reshard the operands, compute, and reshard the results."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.cost.custom import CustomCollective, declared
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.ops.inference import described, planned
from planner.ops.plan import OpPlan
from planner.ops.rule import Call, Operand
from planner.plan.value import Plan
from planner.search.reshard import Ops, plan_reshard
from planner.spmd import world
from planner.spmd.agreement import Side
from planner.spmd.arguments import checksum_of
from planner.spmd.moving import among, layout_text, own_shard, plan_side, plan_text
from planner.spmd.targets import own_placements
from planner.spmd.tasks import Work
from planner.spmd.team import Team

Shards = Sequence[Array | None]


def _text(value: Any) -> str:
    """Return text for an argument, which must be the same on every rank."""
    if isinstance(value, Operand) and value.layout:
        return layout_text(value.layout)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{list(value.shape)} with checksum {checksum_of(value):08x}"
    plain = numbers.Number | np.generic | np.dtype | str | slice | range | type | None
    return repr(value) if isinstance(value, plain) or value is ... else type(value).__name__


def run_op(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: Sequence[Operand],
    options: tuple[Any, Ops, Topology | None, int | str | None],
    collectives: Iterable[CustomCollective],
) -> tuple[Shards, Sequence[Layout], bool]:
    """Return this rank's shard and the layout of each result, and whether the op gives a sequence.

    `tensors` are the DistTensors among the arguments, and `options` the last four of `planned`.
    The ranks agree twice: on the call before the operands move, and again after they compute. So a
    fault that only one rank meets, such as a bad index in its shard, is raised on all of them.
    """
    dst, ops, topology, max_memory = options
    ends = [each.layout for each in tensors if each.layout]
    if not ends:
        raise PlanError(f"{name} needs at least one DistTensor")
    ends += [
        each
        for each in (dst if isinstance(dst, list | tuple) else [dst])
        if isinstance(each, Layout)
    ]
    meshes, rank = list(dict.fromkeys(end.mesh for end in ends)), world.started().rank

    @cache
    def chosen() -> tuple[Call, OpPlan]:
        call = described(name, args, kwargs)
        return call, planned(name, call, own_placements(dst, meshes[0]), ops, topology, max_memory)

    @cache
    def customs() -> Sequence[CustomCollective]:
        return declared(collectives)

    def moving(terms: str, moves: Sequence[Plan], shards: Shards) -> Side:
        if customs():
            moves = [
                plan_reshard(move.src, move.dst, ops=ops, topology=topology, collectives=customs())
                for move in moves
            ]

        def body(team: Team) -> Work:
            moved = []
            for move, shard in zip(moves, shards):
                if move.steps and (rank in move.src.mesh or rank in move.dst.mesh):
                    shard = yield from plan_side(move, shard, None, customs()).body(team)
                moved.append(shard)
            return moved

        terms += f", {', '.join(map(plan_text, moves))}"
        return Side(terms, body, None, [shard for shard in shards if shard is not None])

    def before() -> Side:
        call, plan = chosen()
        shards = [
            own_shard(move.src, rank, operand.data) if rank in move.src.mesh else None
            for operand, move in zip(call.operands, plan.inputs)
        ]
        given = [*map(_text, args), *(f"{key}={_text(kwargs[key])}" for key in sorted(kwargs))]
        terms = f"{'; '.join(given)} to {'; '.join(map(layout_text, plan.layouts))}"
        return moving(terms, plan.inputs, shards)

    def after() -> Side:
        plan = chosen()[1]
        computes = rank in plan.outputs[0].src.mesh
        results = plan.compute(rank, *fitted) if computes else [None] * len(plan.outputs)
        return moving("the results", plan.outputs, results)

    fitted = among(meshes, name, before)
    shards = among(meshes, name, after)
    call, plan = chosen()
    return shards or [None] * len(plan.outputs), plan.layouts, call.several
