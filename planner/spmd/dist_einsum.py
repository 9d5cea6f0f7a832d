"""einsum on distributed tensors."""

from __future__ import annotations

from functools import lru_cache

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.cost.topology import Topology
from planner.einsum import EinsumPlan, plan_einsum
from planner.errors import PlanError
from planner.plan.value import Plan
from planner.search.reshard import Ops
from planner.spmd import world
from planner.spmd.calls import Part, Team
from planner.spmd.engine import Work
from planner.spmd.tensor import (
    DistTensor,
    Placements,
    _checked_tensor,
    _shard,
    among,
    layout_text,
    plan_digest,
    program_for,
)


def einsum(
    equation: str,
    *operands: DistTensor,
    placements: Layout | Placements = None,
    ops: Ops = "any",
    topology: Topology | None = None,
) -> DistTensor:
    """Return `numpy.einsum` of the tensors, after the cheapest reshards that make them fit.

    `placements`, or a Layout, is wanted for the result. Without it the result may be Partial.
    The ranks of all the meshes must make the call.
    """
    if not operands:
        raise PlanError("einsum needs an equation and then at least one DistTensor")
    layouts = [_checked_tensor(operand).layout for operand in operands]
    ends = [*layouts, placements] if isinstance(placements, Layout) else layouts
    rank = world.started().rank

    def planned() -> EinsumPlan:
        return plan_einsum(equation, *layouts, dst=placements, ops=ops, topology=topology)

    def prepare() -> Part:
        plan = planned()
        shards = [_shard(operand.layout, rank, operand.local) for operand in operands]

        def body(team: Team) -> Work:
            fitted = []
            for reshard, shard in zip(plan.inputs, shards):
                fitted.append((yield from _moved(reshard, team, rank, shard)))
            result = plan.compute(rank, *fitted) if rank in plan.output.src.mesh else None
            return DistTensor((yield from _moved(plan.output, team, rank, result)), plan.layout)

        return Part(_terms(plan), body, None, [shard for shard in shards if shard is not None])

    meshes = list(dict.fromkeys(end.mesh for end in ends))
    return among(meshes, "einsum", prepare) or DistTensor(None, planned().layout)


def _moved(plan: Plan, team: Team, rank: int, shard: Array | None) -> Work:
    if not plan.steps or not (rank in plan.src.mesh or rank in plan.dst.mesh):
        return shard
    return (yield from program_for(plan, rank).run(team, shard))


@lru_cache(maxsize=256)
def _terms(plan: EinsumPlan) -> str:
    operands = "; ".join(layout_text(each.src) for each in plan.inputs)
    return f"{plan.equation!r} of {operands} to {plan.layout}, plan {plan_digest(plan.to_json())}"
