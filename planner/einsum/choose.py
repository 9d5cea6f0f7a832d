"""Plan an einsum, as one op of `planner.ops`."""

from __future__ import annotations

from collections.abc import Sequence

from placements import Layout, Placement
from placements.errors import brief
from planner.cost.topology import Topology
from planner.einsum.plan import EinsumPlan
from planner.errors import PlanError
from planner.ops.inference import chosen, whole_results
from planner.ops.rule import Call, Operand
from planner.ops.rules.products import einsum_call
from planner.search.reshard import Ops


def plan_einsum(
    equation: str,
    *operands: Layout,
    dst: Layout | Sequence[Placement] | str | None = None,
    ops: Ops = "any",
    topology: Topology | None = None,
    max_memory: int | str | None = None,
) -> EinsumPlan:
    """Return the cheapest reshards after which each rank can run the einsum on its own shards.

    `dst` is the layout wanted for the result; placements or text are read on the first operand's
    mesh. Without it the result stays as it is computed, which may be Partial. `max_memory` limits
    a rank's shards of the operands and the result together.
    """
    choice = chosen(_call(equation, operands), dst, ops, topology, max_memory)
    return EinsumPlan(
        equation,
        choice.inputs,
        choice.outputs[0],
        stopped_early=choice.stopped_early,
        flops=choice.flops,
        compute_seconds=choice.compute_seconds,
    )


def whole_result(equation: str, operands: Sequence[Layout]) -> Layout:
    """Check an einsum, and return its result's layout if replicated on the first operand's mesh."""
    return whole_results(_call(equation, operands))[0]


def _call(equation: str, operands: Sequence[Layout]) -> Call:
    for operand in operands:
        if not isinstance(operand, Layout):
            raise PlanError(f"each operand must be a Layout, not {brief(operand)}")
    return einsum_call(equation, *[Operand(each.shape, each.dtype, each) for each in operands])
