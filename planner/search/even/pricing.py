"""The cost of a move, and a lower bound on the cost that remains: in bytes, or in time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from placements.spans import Span, split_positions
from planner.cost.algorithms import Loads, Spread, spread_of
from planner.cost.estimate import busiest_links, rates, ticks
from planner.cost.topology import Topology
from planner.search.even.bounds import Goal, exchange_traffic
from planner.search.even.class_moves import Move
from planner.search.even.states import Space, State
from planner.steps.kinds import KINDS, LOCAL_KINDS
from planner.steps.routing import Grouping, in_unit


class Price(NamedTuple):
    """A move's cost. Unless `final`, it is a lower bound, and the step must be built to know."""

    cost: int
    final: bool = True


class ByTraffic:
    """Prices in bytes, worked out from the states alone, with no loop over the ranks."""

    def __init__(self, space: Space) -> None:
        self.space, self.itemsize = space, space.dtype.itemsize
        self.levels = [0] * len(space.spans)

    def traffic(self, before: State, move: Move) -> Price:
        """Return a move's traffic in bytes."""
        if move.kind in LOCAL_KINDS:
            return Price(0)
        if (kind := KINDS[move.kind]).even_traffic is None:
            elements, final = exchange_traffic(self.space, before, move.state)
            return Price(elements * self.itemsize, final)
        shard, members = self.space.shard(before), self.space.group_size(move.factors)
        return Price(kind.even_traffic(shard, members) * self.itemsize)

    price = traffic

    def remaining(self, goal: Goal, state: State) -> tuple[int, int]:
        """Return lower bounds on the cost to the goal, and on the collectives at that cost."""
        gap = goal.gap(state)
        least = goal.least_traffic(gap)
        return least * self.itemsize, max(least > 0, goal.least_steps(state, gap))


def _spread(ranks: np.ndarray, span: Span, unit: int) -> bool:
    """Tell whether any group along a span has ranks in more than one unit."""
    lo, hi = span
    units = (ranks // unit).reshape(lo, hi // lo, -1)
    return bool((units != units[:, :1]).any())


def span_levels(ranks: np.ndarray, spans: tuple[Span, ...], units: tuple[int, ...]) -> list[int]:
    """Return, for each span, the outermost level of links that its groups cross.

    On x=2,y=2 with two ranks in a node, x crosses nodes and y does not, so this is [1, 0].
    """
    return [sum(_spread(ranks, span, unit) for unit in units) for span in spans]


class ByTime(ByTraffic):
    """Prices in ticks on a topology."""

    def __init__(self, space: Space, topology: Topology) -> None:
        super().__init__(space)
        self._topology = topology
        self._ranks = self.space.mesh.mesh.ravel()
        self.levels = span_levels(self._ranks, self.space.spans, topology.units)
        self._pairs: dict[tuple[int, ...], tuple[Loads, Spread]] = {}
        by_level = list(zip(*(rates(topology, kind) for kind in KINDS)))
        self._latency = [min(rate.latency for rate in level) for level in by_level]
        self._per_byte = [min(rate.per_byte for rate in level) for level in by_level]
        self._outer = self._aligned_levels()
        self._unit_goals: dict[State, list[Goal]] = {}  # by target, one for each of `_outer`

    def _aligned_levels(self) -> list[tuple[int, tuple[int, ...]]]:
        """Return each level whose units line up with the mesh, and the factors that cross it.

        On x=2,y=2 with two ranks in a node, a node is one value of x. The nodes then act as the
        ranks of the mesh x=2, and the traffic bound for that mesh holds for the links between them.
        """
        found = []
        for level, unit in enumerate(self._topology.units, 1):
            outer = tuple(factor for factor, own in enumerate(self.levels) if own >= level)
            count = len(Grouping(self._ranks // unit, self._ranks).keys)
            if outer and count == self.space.group_size(outer):
                found.append((level, outer))
        return found

    def _pairs_on_links(self, factors: tuple[int, ...]) -> tuple[Loads, Spread]:
        """Return how many of a collective's equal messages load each level, and how it lies."""
        if factors not in self._pairs:
            ranks, units = self._ranks, self._topology.units
            group, _ = split_positions(len(ranks), [self.space.spans[f] for f in factors])
            near = [Grouping(in_unit(group, ranks, unit), ranks) for unit in (1, *units, None)]
            peers = np.diff([grouping.counts[grouping.group] for grouping in near], axis=0)
            self._pairs[factors] = (
                busiest_links(list(peers), ranks, units),
                spread_of(group, ranks, units),
            )
        return self._pairs[factors]

    def price(self, before: State, move: Move) -> Price:
        """Return a move's time, or a lower bound if that depends on which ranks send to which."""
        if move.kind in LOCAL_KINDS:
            return Price(0)
        if (kind := KINDS[move.kind]).is_free:
            return Price(self._least(Goal.of(self.space, move.state), before), final=False)
        shard, members = self.space.shard(before), self.space.group_size(move.factors)
        piece = shard // members if kind.scatters or kind.returns else shard
        piece *= self.itemsize * kind.passes
        pairs, spread = self._pairs_on_links(tuple(sorted(move.factors)))
        loads, peers = pairs.times(piece), members - 1
        final = not kind.returns or shard % members == 0  # else its shares differ in size
        return Price(
            ticks(self._topology, move.kind, loads, peers, 1, spread, piece * peers), final
        )

    def _least(self, goal: Goal, state: State) -> int:
        """Return a lower bound on time, from what a rank must receive and what a node must."""
        least = goal.least_traffic(goal.gap(state)) * self.itemsize
        if not least:
            return 0
        reach = max(self.levels)
        per_byte = self._per_byte[0]
        if reach:  # a rank can receive over both of its links at once
            per_byte = per_byte * self._per_byte[1] // (per_byte + self._per_byte[1])
        time: int = min(self._latency[: reach + 1]) + least * per_byte
        if goal.target not in self._unit_goals:
            self._unit_goals[goal.target] = [goal.seen_by(outer) for _, outer in self._outer]
        for (level, _), nodes in zip(self._outer, self._unit_goals[goal.target]):
            if crossing := nodes.least_traffic(nodes.gap(state)) * self.itemsize:
                time = max(time, self._latency[level] + crossing * self._per_byte[level])
        return time

    def remaining(self, goal: Goal, state: State) -> tuple[int, int]:
        least = self._least(goal, state)
        return least, int(least > 0)
