"""A lower bound on the time from a state to a goal: latencies to wait for, and bytes to move.

The bytes are those of `bounds.py`, for one rank and for whole nodes. The latencies follow from the
fan-in, the number of shards that go into one shard of the target. A step among m ranks divides it
by m at most, and waits longer the more ranks it has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from placements.spans import divisors, largest_divisor
from planner.cost.algorithms import CARRIES
from planner.cost.estimate import protocols
from planner.cost.link import LINK_KINDS
from planner.cost.time_floor import BestCase, best_case
from planner.cost.topology import Topology
from planner.search.even.bounds import Goal
from planner.search.even.states import REPLICATED, Space, State, mask_of, most_met
from planner.steps.kinds import KINDS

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
        near = largest_divisor(left, waits.node)
        if members > 1 or must_cross or near > inside:
            wait = waits.across + waits.across_peer * max(members - 2, 0)
            ways.append(wait + least_wait(waits, near, left // near, False))
    return min(ways, default=0)


@lru_cache(maxsize=64)
def _inner_waits(topology: Topology, kinds: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
    """Return `Waits.inside`. A permute is left out, since it brings no fan-in down."""
    useful = [kind for kind in kinds if KINDS[kind].is_grouped or KINDS[kind].reduces]
    return tuple({rate[:2] for kind in useful for rate in protocols(topology, kind)[0]})


class TimeBounds:
    """Bounds in ticks for the states of one space.

    `units` has the ranks in a node, a rack and so on, as the factors' levels make them. If the mesh
    does not line up, a real node has more, `real_node`. There, and where digits overlap, a bound is
    only an estimate, as the prices are.
    """

    def __init__(
        self,
        space: Space,
        topology: Topology,
        levels: Sequence[int],
        units: Sequence[int],
        real_node: int,
    ) -> None:
        self._space, self._levels, self._unit_ranks = space, levels, units
        self._itemsize = space.dtype.itemsize
        self._best = best_case(topology, _MOVING), best_case(topology)
        self._outer = [
            tuple([f for f, own in enumerate(levels) if own > tier]) for tier in range(len(units))
        ]
        self._node = units[0] if units else space.mesh.size
        self._real_node = max(real_node, self._node)
        # The innermost factor across nodes, if a real node has some of its ranks too.
        self.border = self._outer[0][-1] if self._real_node > self._node else None
        self._unit_goals: dict[State, list[Goal]] = {}
        self._smallest = space.elements // space.mesh.size * self._itemsize  # of any shard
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
        self._trees = [
            rate
            for level in protocols(topology, "all_reduce")[1 : len(self._outer) + 1]
            for rate in level
            if rate.algorithm == "tree"
        ]
        self._met = cache(lambda *masks: most_met(*map(space.digits_in, masks)))
        self._with_a_tree = cache(self._least_with_a_tree)
        self._rings = {
            rate
            for kind in CARRIES["ring"]
            for level in protocols(topology, kind)[1 : len(self._outer) + 1]
            for rate in level
            if rate.algorithm != "direct"
        }

    def _entering(self, goal: Goal, state: State, best: BestCase) -> tuple[int, int]:
        """Return the ticks in which bytes can enter a node or rack, and the outermost level."""
        if (goals := self._unit_goals.get(goal.target)) is None:
            goals = self._unit_goals[goal.target] = [goal.seen_by(fs) for fs in self._outer]
        time = outermost = 0
        for level, (unit, ranks) in enumerate(zip(goals, self._unit_ranks), 1):
            if elements := unit.least_traffic(unit.gap(state), overlap_blocks=True):
                time = max(time, best.for_one_unit(level, elements * self._itemsize, ranks))
                outermost = level
        last = self.border
        if last is not None and (goal.target[last] == REPLICATED or state[last] < 0):
            time = time * self._node // self._real_node  # a ring may use all of a real node's cards
        return time, outermost

    def _fan_in(self, goal: Goal, state: State, sharing: int) -> tuple[int, int]:
        """Return the fan-in inside and across nodes: the addends, and digits of no use."""
        radices, clashes, levels = self._space.radices, self._space.clashes, self._levels
        target, mask = goal.target, goal.mask
        inside, across, overlapping = 1, 1, []
        for factor, held in enumerate(state):
            if held and target[factor] >= 0 and (held < 0 or not clashes[held] & mask):
                if levels[factor]:
                    across *= radices[factor]
                else:
                    inside *= radices[factor]
            elif held > 0 and target[factor] >= 0 and not mask >> held & 1:
                overlapping.append(factor)
        if overlapping:
            met = self._met(mask_of([state[factor] for factor in overlapping]), mask)
            if any(levels[factor] for factor in overlapping):
                across *= met
            else:
                inside *= met
        if across > 1 and goal.is_partial:
            # A factor that ends as Partial may take a digit's place.
            left = inside * across // math.gcd(inside * across, sharing)
            inside = largest_divisor(left, self._node)
            return inside, left // inside
        return inside // math.gcd(inside, sharing), across

    def remaining(self, goal: Goal, state: State) -> int:
        """Return a lower bound on the time of any steps from a state to a goal."""
        if not (least := goal.least_traffic(gap := goal.gap(state), overlap_blocks=True)):
            return 0
        best = self._best[goal.is_partial or gap.addends > 1]
        by_rank = best.for_one_rank(least * self._itemsize, crossing=bool(self._outer))
        by_unit, level = self._entering(goal, state, best)
        inside, across = self._fan_in(goal, state, gap.sharing)
        reduces = goal.is_partial or min(state) < 0
        first = self._best[reduces].latency[level] + max(by_rank, by_unit)
        time = by_rank + least_wait(self._waits[reduces], inside, across, level > 0)
        if level:
            waits = self._waits_with_bytes[reduces]
            time = max(time, by_unit + least_wait(waits, inside, across, True))
            if len(self._outer) == 1 and not goal.is_partial:
                wait = least_wait(self._waits[reduces], inside, across, True)
                time = max(time, self._with_sharing(goal, state, by_unit, wait))
        if reduces and self._trees:
            addends = inside * across if goal.is_partial else gap.addends
            time = min(time, self._with_a_tree(addends, inside * across))
        return max(first, time)

    def _least_with_a_tree(self, addends: int, fan_in: int) -> int:
        """Return a bound on the ways that sum some addends by a tree across nodes.

        A tree's wait grows only with the logarithm of the nodes, so `least_wait` leaves it out.
        """
        times = []
        for members in divisors(addends):
            nodes, left = max(2, -(-members // self._real_node)), fan_in // members
            near = largest_divisor(left, self._node)
            rest = least_wait(self._waits[True], near, left // near, False)
            for latency, per_hop, per_byte, *_ in self._trees:
                wait = latency + min(latency, per_hop) * ((nodes - 1).bit_length() - 1)
                times.append(wait + per_byte * self._smallest * self._node * (nodes - 1) + rest)
        return min(times)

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
        reduces = cut < space.mesh.size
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
