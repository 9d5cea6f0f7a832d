"""The cost of a move, and a lower bound on the cost that remains: in bytes, or in time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.cost.algorithms import Loads, Spread
from planner.cost.estimate import busiest_links, rates, spread_along, ticks
from planner.cost.topology import Topology
from planner.search.even.bounds import Goal, exchange_traffic
from planner.search.even.class_moves import Move
from planner.search.even.digit_loads import DigitLoads
from planner.search.even.states import Space, State, mask_of
from planner.search.even.time_bounds import TimeBounds
from planner.steps.kinds import KINDS, LOCAL_KINDS
from planner.steps.seating import Seating, seating_of


class Price(NamedTuple):
    """A move's cost. Unless `final`, it is a lower bound, and the step must be built to know."""

    cost: int
    final: bool = True


_FREE = Price(0)


class ByTraffic:
    """Prices in bytes, worked out from the states alone, with no loop over the ranks."""

    def __init__(self, space: Space) -> None:
        self.space, self.itemsize = space, space.dtype.itemsize
        self.levels: Sequence[int] = [0] * len(space.spans)

    def traffic(self, before: State, move: Move) -> Price:
        """Return a move's traffic in bytes."""
        if move.kind in LOCAL_KINDS:
            return _FREE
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


class ByTime(ByTraffic):
    """Prices in ticks on a topology. They are in closed form if the mesh lines up with the nodes.

    On x=2,y=2 with two ranks in a node it does, as a node is one value of x. On x=4,y=6 with eight
    in a node it does not, and a permute or an exchange has only a bound until its step is built.
    """

    def __init__(self, space: Space, topology: Topology) -> None:
        super().__init__(space)
        self._topology = topology
        self._seating = seating = seating_of(space.mesh.rank_ids, topology.units)
        self.levels = levels = seating.levels(space.spans)
        aligned = all(
            seating.unit_count(unit)
            == space.group_size(f for f, own in enumerate(levels) if own > tier)
            for tier, unit in enumerate(seating.crossed)
        )
        self._digits = DigitLoads(space, levels, len(seating.crossed)) if aligned else None
        self._bounds = TimeBounds(space, topology, seating, levels, aligned)
        self._collectives: dict[tuple[str, int, tuple[int, ...]], Price] = {}
        self._free_moves: dict[tuple[State, Move], Price] = {}

    def price(self, before: State, move: Move) -> Price:
        """Return a move's time, or a lower bound if that depends on which ranks send to which."""
        if move.kind in LOCAL_KINDS:
            return _FREE
        if not move.factors:
            if (found := self._free_moves.get((before, move))) is None:
                found = self._free_moves[before, move] = self._free_move(before, move)
            return found
        key = move.kind, self.space.shard(before), move.factors
        if (found := self._collectives.get(key)) is None:
            found = self._collectives[key] = self._collective(*key)
        return found

    def _collective(self, name: str, shard: int, factors: tuple[int, ...]) -> Price:
        if self._digits:
            pairs, spread = self._digits.collective(factors)
        else:
            spans = tuple([self.space.spans[factor] for factor in sorted(factors)])
            pairs, spread = self._seating.remembered(_counted_collective, spans)
        kind, peers = KINDS[name], spread.members - 1
        piece = shard // spread.members if kind.scatters or kind.returns else shard
        piece *= self.itemsize * kind.passes
        final = not kind.returns or shard % spread.members == 0  # else its shares differ in size
        time = ticks(self._topology, name, pairs.times(piece), peers, 1, spread, piece * peers)
        return Price(time, final)

    def _free_move(self, before: State, move: Move) -> Price:
        """Price a permute or an exchange."""
        topology, (kind, after, _) = self._topology, move
        whole_shards = KINDS[kind].even_traffic is not None
        if self._digits and whole_shards:
            if between := self._digits.permute(before, after):
                least, most = (ticks(topology, kind, at.times(self.itemsize), 1) for at in between)
                return Price(least, least == most)
        elif self._digits and self.space.lined_up(before, mask_of(after)):
            loads, peers, final = self._digits.exchange(before, after)
            return Price(ticks(topology, kind, loads.times(self.itemsize), peers), final)
        need = self._bounds.need(Goal.of(self.space, after), before, counting=False)
        if need is None:
            return Price(0, final=False)
        peers = 1 if whole_shards else need.inside * need.across
        usable = rates(topology, kind)[need.level : len(self._seating.crossed) + 1]
        wait = min([rate.latency + rate.per_peer * (peers - 1) for rate in usable])
        return Price(wait + max(need.by_rank, need.by_unit), final=False)

    def remaining(self, goal: Goal, state: State) -> tuple[int, int]:
        least = self._bounds.remaining(goal, state)
        return least, int(least > 0)


def _counted_collective(
    seating: Seating, spans: tuple[tuple[int, int], ...]
) -> tuple[Loads, Spread]:
    """Return `DigitLoads.collective` for any seating, by counting rank by rank."""
    near = [seating.cells(spans, unit) for unit in (1, *seating.tiers, None)]
    peers = np.diff([cells.counts[cells.group] for cells in near], axis=0)
    return busiest_links(list(peers), seating.ranks, seating.tiers), spread_along(seating, spans)
