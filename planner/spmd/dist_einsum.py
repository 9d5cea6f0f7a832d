"""einsum on distributed tensors."""

from __future__ import annotations

from collections.abc import Iterable

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.cost.custom import CustomCollective, declared
from planner.cost.topology import Topology
from planner.einsum import EinsumPlan, plan_einsum
from planner.errors import PlanError
from planner.search.reshard import Ops, plan_reshard
from planner.spmd import world
from planner.spmd.agreement import Side
from planner.spmd.tasks import Work
from planner.spmd.team import Team
from planner.spmd.tensor import (
    DistTensor,
    Placements,
    among,
    checked_tensor,
    layout_text,
    own_shard,
    plan_side,
    plan_text,
)


def einsum(
    equation: str,
    *operands: DistTensor,
    placements: Layout | Placements = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    collectives: Iterable[CustomCollective] = (),
) -> DistTensor:
    """Return `numpy.einsum` of the tensors, after the cheapest reshards that make them fit.

    `placements`, or a Layout, is wanted for the result. Without it the result may be Partial.
    The ranks of all the meshes must make the call. The reshards may use `collectives`.
    """
    if not operands:
        raise PlanError("einsum needs an equation and then at least one DistTensor")
    layouts = [checked_tensor(operand).layout for operand in operands]
    ends = [*layouts, placements] if isinstance(placements, Layout) else layouts
    rank = world.started().rank

    def planned() -> EinsumPlan:
        return plan_einsum(equation, *layouts, dst=placements, ops=ops, topology=topology)

    def prepare() -> Side:
        plan, customs = planned(), declared(collectives)
        shards = [own_shard(operand.layout, rank, operand.local) for operand in operands]
        moves = [*plan.inputs, plan.output]
        if customs:
            moves = [
                plan_reshard(move.src, move.dst, ops=ops, topology=topology, collectives=customs)
                for move in moves
            ]

        def moved(team: Team, at: int, shard: Array | None) -> Work:
            if not (move := moves[at]).steps or not (
                rank in move.src.mesh or rank in move.dst.mesh
            ):
                return shard
            return (yield from plan_side(move, shard, None, customs).body(team))

        def body(team: Team) -> Work:
            fitted = []
            for at, shard in enumerate(shards):
                fitted.append((yield from moved(team, at, shard)))
            result = plan.compute(rank, *fitted) if rank in plan.output.src.mesh else None
            return DistTensor((yield from moved(team, -1, result)), plan.layout)

        given, how = "; ".join(map(layout_text, layouts)), ", ".join(map(plan_text, moves))
        terms = f"{plan.equation!r} of {given} to {layout_text(plan.layout)}, {how}"
        return Side(terms, body, None, [shard for shard in shards if shard is not None])

    meshes = list(dict.fromkeys(end.mesh for end in ends))
    return among(meshes, "einsum", prepare) or DistTensor(None, planned().layout)
