"""The time floor: a lower bound on any plan's estimated time.

`floor_seconds` bounds the estimate, not the real time. It is 0 if the floor is. Otherwise it is a
latency plus the largest of three transfer times. For each level it takes the lowest latency and the
highest bandwidth of any kind of step and protocol. A step's estimate is a latency plus its slowest
transfer, so a plan's is at least any one step's latency plus the sum of the transfers on any one
link.

1. One rank. A step charges a rank's bytes to its link inside the node or to its share of the link
   out, and a ring or a tree charges no fewer in all. So `floor_bytes` takes at least as long as it
   would over both links at once, or over the first alone if all the ranks are in one node.
2. One unit. If a rank wants an element, and its node lacks that element or one of its addends, then
   a value for it must enter the node. Direct messages, rings and trees all charge the node's link
   for each such value. That link has its bandwidth, and no more than its ranks' limits add up to.
   The same holds for racks.
3. All units. If an element's addends lie in no fewer than p > 1 nodes, and its replicas in no fewer
   than r, then it crosses between nodes at least p+r-2 times, as in that bound of floor.py. The
   busiest node takes at least the mean.

The latency is the lowest of any level, and no less than its `min_latency_s`. If bound 2 or 3 is not
zero for a level, some step must use that level, and the latency is the lowest from there outward.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from placements import Layout
from placements.holdings import addend_total
from placements.mesh import Ints
from placements.spans import axis_spans
from planner.cost.estimate import most_in_a_unit, rates
from planner.cost.floor import first_holders, reduction_floor
from planner.cost.link import LINK_KINDS
from planner.cost.topology import Topology
from planner.steps.dim_by_dim import Comparison, replica_spans
from planner.steps.direct import Exchange
from planner.steps.inference import Action
from planner.steps.routing import Grouping, in_unit
from planner.steps.seating import seating_of


class BestCase(NamedTuple):
    """For each level, the best figures in ticks that any of some kinds of step can have."""

    latency: tuple[int, ...]  # of a step whose outermost level is this one or a later one
    per_peer: tuple[int, ...]  # the same, for each peer after the first
    per_byte: tuple[int, ...]
    per_rank_byte: tuple[int, ...]

    def for_one_rank(self, nbytes: int, *, crossing: bool) -> int:
        """Return the least time in which a rank can move bytes, latency aside.

        If the ranks are in more than one node, it can use its inner and outer links at once.
        """
        inner = self.per_byte[0]
        if not crossing:
            return nbytes * inner
        outer = max(self.per_byte[1], self.per_rank_byte[1])
        return nbytes * inner * outer // max(inner + outer, 1)

    def for_one_unit(self, level: int, nbytes: int, ranks: int) -> int:
        """Return the least time in which bytes can enter a unit of up to so many ranks."""
        return max(nbytes * self.per_byte[level], nbytes * self.per_rank_byte[level] // ranks)


@lru_cache(maxsize=64)
def best_case(topology: Topology, kinds: tuple[str, ...] = LINK_KINDS) -> BestCase:
    """Return the best figures of a topology for these kinds of step."""
    levels = zip(*(rates(topology, kind) for kind in kinds))
    latency, per_peer, per_byte, per_rank_byte = zip(
        *([min(rate[figure] for rate in level) for figure in range(4)] for level in levels)
    )
    onward = [tuple([min(own[at:]) for at in range(len(own))]) for own in (latency, per_peer)]
    return BestCase(onward[0], onward[1], per_byte, per_rank_byte)


@lru_cache(maxsize=64)
def _least_wait(topology: Topology, level: int) -> int:
    """Return the least that a step waits if it uses this level or a later one."""
    usable = [rate for kind in LINK_KINDS for rate in rates(topology, kind)[level:]]
    return min(rate.min_latency for rate in usable)


def floor_ticks(src: Layout, dst: Layout, topology: Topology, floor_bytes: int) -> int:
    """Return a time that no plan of built-in steps can beat, given the pair's floor in bytes."""
    if not floor_bytes:
        return 0
    best, itemsize = best_case(topology), src.dtype.itemsize
    sides = [seating_of(side.mesh.rank_ids, topology.units).ranks for side in (src, dst)]
    ranks = np.concatenate(sides)
    crossed = [unit for unit in topology.units if ranks.min() // unit != ranks.max() // unit]
    latency = _least_wait(topology, 0)
    moving = best.for_one_rank(floor_bytes, crossing=bool(crossed))
    for tier, unit in enumerate(crossed):
        entering = max(must_enter(src, dst, topology.units, tier), _joining(src, dst, unit, ranks))
        if entering:
            latency = _least_wait(topology, tier + 1)
            moving = max(moving, best.for_one_unit(tier + 1, entering * itemsize, unit))
    return latency + moving


def must_enter(src: Layout, dst: Layout, tiers: tuple[int, ...], tier: int) -> int:
    """Return the most elements that a unit's ranks want, and cannot make from what they hold.

    From S(0) to R, with 100 elements on two nodes, 50 must enter each node, however many of its
    ranks want them. The target must not be Partial.
    """
    seating, addends = seating_of(dst.mesh.rank_ids, tiers), addend_total(src)
    if (pair := Comparison.of(src, dst, tiers)) and tier < len(seating.units):
        missing = pair.missing(tier)
    else:
        action = Action(axis_spans(src.mesh, src.partial_status), "sum" if addends > 1 else None)
        outer = [load.received for load in Exchange(src, dst, tiers, action).loads()[tier + 1 :]]
        missing = sum(outer[1:], outer[0])
    once = seating.cells(replica_spans(dst), tiers[tier]).index == 0
    lacking: Ints = -(-missing // addends) * once
    return most_in_a_unit(lacking, seating, tier)


def _joining(src: Layout, dst: Layout, unit: int, ranks: Ints) -> int:
    """Return the mean elements that must enter a unit to join addends and hand out results.

    This is the floor's bound for all results, with whole units in the place of ranks.
    """
    if (addends := addend_total(src)) == 1:
        return 0
    old, new = (seating_of(side.mesh.rank_ids, ()).ranks for side in (src, dst))
    arrays = Grouping(in_unit(first_holders(src), old, unit), old).first
    blocks = Grouping(in_unit(first_holders(src, of_any_addend=True), old, unit)[arrays], arrays)
    copies = Grouping(in_unit(first_holders(dst), new, unit), new)
    replicas = int((first_holders(dst) == 0).sum())
    holding, wanting = -(-addends // blocks.counts.max()), -(-replicas // copies.counts.max())
    if holding == 1:  # each unit may have all the addends, and reduce them for itself
        return 0
    units = len(Grouping(ranks // unit, ranks).keys)
    return reduction_floor(src.nbytes // src.dtype.itemsize, int(holding), int(wanting), units)
