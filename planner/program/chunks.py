"""Inside one host, a large plan is faster in rounds that are small enough to stay in cache."""

import dataclasses

from placements.holdings import Holdings
from planner.cost.rounds import DimRounds, dim_tiles
from planner.plan.value import Plan

ROUND_BYTES = 2**22  # what a rank sends in one step of a round
LEAST_MESSAGE_BYTES = 2**18
MOST_ROUNDS = 256
MOST_RUNS = 2**14  # on one dim; with more, the index work of the rounds costs more than they save


def in_chunks(plan: Plan) -> Plan:
    """Return the plan in such rounds, if that pays. Results keep their bits, and scratch shrinks.

    Only the leading dim is cut, so contiguous messages stay so. An exchange in which replicas share
    the sending runs whole, as they would take turns.
    """
    if plan.rounds > 1 or plan.traffic_bytes < 2 * ROUND_BYTES or plan.is_custom:
        return plan
    lead = next((dim for dim, length in enumerate(plan.src.shape) if length > 1), None)
    parts = 1
    for step in plan.steps:
        if lead is None or (step.traits.shares_sending and Holdings(step.before).replicas > 1):
            return plan
        if not step.is_local:
            sent = step.traffic_bytes // step.traits.passes
            each = max(ROUND_BYTES, LEAST_MESSAGE_BYTES * step.routing.peers())
            parts = max(parts, min(sent // each, MOST_ROUNDS))
    assert lead is not None
    layouts, rounds = plan.layouts, [DimRounds()] * plan.src.ndim
    if max(dim.most_runs for layout in layouts for dim in layout.dim_splits) > MOST_RUNS:
        return plan
    finest = dim_tiles(layouts)[lead].finest
    ends = (plan.src.dim_splits[lead], plan.dst.dim_splits[lead])
    if all(dim.cells >= parts * dim.blocks for dim in ends if dim.blocks > 1) and any(
        dim.blocks > 1 for dim in ends
    ):
        # The dim is dealt out in many turns, so any stretch of it has a share for every rank.
        rounds[lead] = DimRounds(batches=min(parts, finest.batches))
    else:
        rounds[lead] = DimRounds(parts=min(parts, finest.parts))
    return dataclasses.replace(plan, tiling=tuple(rounds))
