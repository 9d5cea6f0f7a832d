"""A lower bound on the time from a state to a goal: latencies to wait for, and bytes to move.

The bytes are those of `bounds.py`, for one rank and for whole nodes. The latencies follow from the
fan-in, the number of shards that go into one shard of the target. A step among m ranks divides it
by m at most, and waits longer the more ranks it has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from placements.spans import divisors
from planner.cost.algorithms import CARRIES
from planner.cost.estimate import protocols
from planner.cost.link import LINK_KINDS
from planner.cost.time_floor import best_case, must_enter
from planner.cost.topology import Topology
from planner.search.even.bounds import Goal
from planner.search.even.states import REPLICATED, Space, State
from planner.steps.kinds import KINDS
from planner.steps.seating import Seating

# The kinds that are of use where nothing is Partial.
_MOVING = tuple([k for k in LINK_KINDS if KINDS[k].is_free or not KINDS[k].reduces])


class Waits(NamedTuple):
    """What a step takes besides the bytes that a bound counts apart."""

    inside: tuple[tuple[int, int], ...]  # the latency and what a peer adds, for each kind of step
    across: int
    across_peer: int
    node: int  # the most ranks in a node
    shard: int = 0  # the time of the smallest shard's bytes inside a node, if those count here

    def within(self, members: int) -> int:
        """Return the least that a step among so many ranks of one node takes."""
        wait = min([latency + per_peer * (members - 2) for latency, per_peer in self.inside])
        return wait + self.shard - self.shard // members


@lru_cache(maxsize=2**14)
def least_wait(waits: Waits, inside: int, across: int, must_cross: bool) -> int:
    """Return the least latency in which a fan-in can be brought down to 1.

    `inside` is the part of the fan-in that lies on factors inside a node, and `across` the rest. A
    step across nodes can also hand a node's worth of it to those factors. So from 64 across nodes
    of 8, one way is a step among 8 nodes and then one inside each. Another is a permute, a step
    inside, a second permute and a second step inside.
    """
    ways = [
        waits.within(members) + least_wait(waits, inside // members, across, must_cross)
        for members in divisors(inside)[1:]
    ]
    for members in divisors(inside * across) if must_cross or across > 1 else ():
        left = inside * across // members
        near = max([part for part in divisors(left) if part <= waits.node])
        if members > 1 or must_cross or near > inside:
            wait = waits.across + waits.across_peer * max(members - 2, 0)
            ways.append(wait + least_wait(waits, near, left // near, False))
    return min(ways, default=0)


@lru_cache(maxsize=64)
def _inner_waits(topology: Topology, kinds: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
    """Return `Waits.inside`. A permute is left out, since it brings no fan-in down."""
    useful = [kind for kind in kinds if KINDS[kind].is_grouped or KINDS[kind].reduces]
    return tuple({rate[:2] for kind in useful for rate in protocols(topology, kind)[0]})


class Need(NamedTuple):
    """What any way from a state to a goal has to do."""

    by_rank: int  # ticks in which the busiest rank can receive its bytes
    by_unit: int  # ticks in which bytes can enter the busiest node or rack, or 0 if none must
    level: int  # the outermost level that must be used
    inside: int  # the fan-in, as in `least_wait`
    across: int


class TimeBounds:
    """Bounds in ticks for the states of one space. `aligned` is whether it lines up with nodes."""

    def __init__(
        self,
        space: Space,
        topology: Topology,
        seating: Seating,
        levels: Sequence[int],
        aligned: bool,
    ) -> None:
        self._space, self._seating, self._levels, self._aligned = space, seating, levels, aligned
        self._topology, self._itemsize = topology, space.dtype.itemsize
        self._best = best_case(topology, _MOVING), best_case(topology)
        self._outer = [
            tuple([f for f, own in enumerate(levels) if own > tier])
            for tier in range(len(seating.crossed))
        ]
        self._unit_ranks = [
            seating.size // space.group_size(outer) if aligned else unit
            for outer, unit in zip(self._outer, seating.crossed)
        ]
        self._node = self._unit_ranks[0] if self._outer else seating.size
        self._unit_goals: dict[State, list[Goal]] = {}
        self._smallest = space.elements // seating.size * self._itemsize  # of any shard
        outer = min(1, len(self._outer))
        self._waits = [
            Waits(_inner_waits(topology, kinds), b.latency[outer], b.per_peer[outer], self._node)
            for kinds, b in zip((_MOVING, LINK_KINDS), self._best)
        ]
        # A step inside a node moves most of a shard, while nothing enters the node.
        self._waits_with_bytes = [
            waits._replace(shard=self._smallest * best.per_byte[0])
            for waits, best in zip(self._waits, self._best)
        ]
        # A tree's wait grows only with the logarithm of the fan-in, so it is bounded apart.
        shards = self._smallest * (self._node if aligned else 1)
        trees = [
            rate.latency + rate.per_byte * shards
            for level in protocols(topology, "all_reduce")[1 : len(self._outer) + 1]
            for rate in level
            if rate.algorithm == "tree"
        ]
        self._tree = min(trees, default=None)
        self._rings = {
            rate
            for kind in CARRIES["ring"]
            for level in protocols(topology, kind)[1 : len(self._outer) + 1]
            for rate in level
            if rate.algorithm != "direct"
        }

    def need(self, goal: Goal, state: State, *, counting: bool = True) -> Need | None:
        """Return what there is to do, or None if it may take no message.

        Where nodes do not line up with the mesh, what must enter one has to be counted, which is
        slow. Unless `counting`, that part is left out.
        """
        if not (least := goal.least_traffic(gap := goal.gap(state))):
            return None
        best = self._best[goal.is_partial or gap.addends > 1]
        by_unit = level = 0
        for tier, elements in enumerate(self._entering(goal, state, counting)):
            if elements:
                level, ranks = tier + 1, self._unit_ranks[tier]
                by_unit = max(by_unit, best.for_one_unit(level, elements * self._itemsize, ranks))
        by_rank = best.for_one_rank(least * self._itemsize, crossing=bool(self._outer))
        return Need(by_rank, by_unit, level, *self._fan_in(goal, state, gap.sharing))

    def _entering(self, goal: Goal, state: State, counting: bool) -> list[int]:
        """Return, for each tier that the mesh crosses, the elements that must enter some unit."""
        if self._aligned:
            if (goals := self._unit_goals.get(goal.target)) is None:
                goals = self._unit_goals[goal.target] = [goal.seen_by(fs) for fs in self._outer]
            return [units.least_traffic(units.gap(state)) for units in goals]
        if goal.is_partial or not counting:
            return []
        ends, tiers = (
            (self._space.layout(state), self._space.layout(goal.target)),
            self._topology.units,
        )
        return [must_enter(*ends, tiers, tier) for tier in range(len(self._outer))]

    def _fan_in(self, goal: Goal, state: State, sharing: int) -> tuple[int, int]:
        """Return the fan-in inside and across nodes: the addends, and digits of no use."""
        radices, clashes, levels = self._space.radices, self._space.clashes, self._levels
        target, mask = goal.target, goal.mask
        inside = across = 1
        for factor, held in enumerate(state):
            if held and target[factor] >= 0 and (held < 0 or not clashes[held] & mask):
                if levels[factor]:
                    across *= radices[factor]
                else:
                    inside *= radices[factor]
        if across > 1 and (goal.is_partial or (not self._aligned and REPLICATED in state)):
            # A replica may be near, and a factor that ends as Partial may take a digit's place.
            left = inside * across // math.gcd(inside * across, sharing)
            inside = max([part for part in divisors(left) if part <= self._node])
            return inside, left // inside
        return inside // math.gcd(inside, sharing), across

    def remaining(self, goal: Goal, state: State, *, counting: bool = True) -> int:
        """Return a lower bound on the time of any steps from a state to a goal."""
        if (need := self.need(goal, state, counting=counting)) is None:
            return 0
        by_rank, by_unit, level, inside, across = need
        reduces = goal.is_partial or min(state) < 0
        first = self._best[reduces].latency[level] + max(by_rank, by_unit)
        time = by_rank + least_wait(self._waits[reduces], inside, across, level > 0)
        if level:
            waits = self._waits_with_bytes[reduces]
            time = max(time, by_unit + least_wait(waits, inside, across, True))
            if self._aligned and len(self._outer) == 1 and not goal.is_partial:
                wait = least_wait(self._waits[reduces], inside, across, True)
                time = max(time, self._with_sharing(goal, state, by_unit, wait))
        if reduces and self._tree is not None:
            time = min(time, self._tree)
        return max(first, time)

    def least_across(self, goal: Goal, state: State) -> int:
        """Return a lower bound on the time of the ways that have a step across nodes.

        If the factors across nodes already hold their digits, what one step changes there another
        must change back.
        """
        need, best = self.need(goal, state, counting=False), self._best[True]
        settled = self._aligned and all(0 < state[f] == goal.target[f] for f in self._outer[0])
        return best.latency[1] * (1 + settled) + (need.by_rank if need else 0)

    def _with_sharing(self, goal: Goal, state: State, by_unit: int, wait: int) -> int:
        """Return a bound that counts the steps inside nodes without which bytes cross many times.

        `by_unit` has each byte enter a node once. If 8 ranks there want it, they must then gather
        among themselves, or it enters 8 times, or half of each. In the same way, 8 addends in one
        node are summed before they leave, or they all leave. Only a ring or a tree does both at
        once, and it has its own latency.
        """
        space, levels, itemsize = self._space, self._levels, self._itemsize
        addends, replicas, cut = [1, 1], [1, 1], 1
        for level, radix, held, want in zip(levels, space.radices, state, goal.target):
            if held < 0:
                addends[level > 0] *= radix
            else:
                cut *= radix
            if want == REPLICATED:
                replicas[level > 0] *= radix
        reduces = cut < self._seating.size
        if addends[0] > 1 and min(addends[1], replicas[1]) == 1:
            copies, shard = addends[0], space.elements // cut
        elif replicas[0] > 1 and min(addends[1], replicas[1]) == 1:
            copies, shard = replicas[0], space.shard(goal.target)
        else:
            return 0
        best, times = self._best[reduces], []
        inner = shard * itemsize * best.per_byte[0]
        slowest = max(best.per_byte[1], best.per_rank_byte[1] // self._node)
        for members in divisors(copies):
            within, left = inner - inner // members, copies // members
            # Only the results need cross again, and not each addend or replica on its way.
            again = by_unit * (left - 1) // max(addends[1], replicas[1])
            times.append(within + wait + by_unit + again)
            for rate in self._rings if left > 1 else ():
                hops = 0 if rate.algorithm == "tree" else 2 * left - 2
                moving = by_unit * max(rate.per_byte, slowest) // max(slowest, 1)
                times.append(within + rate.latency + rate.per_peer * hops + moving)
        return min(times)
