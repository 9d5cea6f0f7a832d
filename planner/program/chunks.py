"""Inside one host, a large plan is faster in rounds that are small enough to stay in cache."""

import dataclasses

from planner.cost.rounds import DimRounds, dim_tiles
from planner.plan.value import Plan

ROUND_BYTES = 2**22  # what a rank sends in one step of a round
READ_ROUND_BYTES = 2**19  # the same if it is read from shared memory, where a round costs less
LEAST_MESSAGE_BYTES = 2**18
MOST_ROUNDS = 256


def in_chunks(plan: Plan, reads_sources: bool = False) -> Plan:
    """Return the plan in such rounds, if that pays. Results keep their bits, and scratch shrinks.

    Only the leading dim is cut, so contiguous messages stay so. Split factors would make each
    round's index work long, and the senders of an exchange would take turns where they now share.
    """
    round_bytes = READ_ROUND_BYTES if reads_sources else ROUND_BYTES
    if plan.rounds > 1 or plan.traffic_bytes < 2 * round_bytes or plan.is_custom:
        return plan
    layouts, parts = plan.layouts, 1
    if any(layout.split_factors for layout in layouts):
        return plan
    for step in plan.steps:
        if step.traits.shares_sending:
            return plan
        if not step.is_local:
            sent = step.traffic_bytes // step.traits.passes
            each = max(round_bytes, LEAST_MESSAGE_BYTES * step.routing.peers())
            parts = max(parts, sent // each)
    rounds = [DimRounds()] * plan.src.ndim
    lead = next((dim for dim, length in enumerate(plan.src.shape) if length > 1), None)
    if lead is None:
        return plan
    rounds[lead] = DimRounds(min(parts, MOST_ROUNDS, dim_tiles(layouts)[lead].finest.parts))
    return dataclasses.replace(plan, tiling=tuple(rounds))
