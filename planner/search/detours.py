"""Look for a cheaper way between two layouts through other, plain ones.

A search only tries moves that lead toward its target. On a network, a step that leads elsewhere
can still pay: it may leave the next one fewer peers, or keep it inside the nodes. On dp=4,tp=8,
S(0),R goes to S(1),S(1) soonest by way of S(0),S(1).

A stop is a plain layout on the source's mesh that is no larger than the ends, and a leg is the
direct route between two stops. This is A* over the stops, backward from the target. So no plan
loses by much to two others of ours that meet at a stop, since those are made of legs too.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Protocol

from placements import Layout
from placements.spans import edges_of
from planner.search.even.states import REPLICATED, State
from planner.search.request import Route
from planner.search.rounded import Rounded

TOLERANCE = Fraction(1008, 1000)  # a detour is taken only if the direct route is dearer than this
FEW_CHOICES = 32  # up to this many plain layouts all are tried, as are a matrix's on three axes
FEW_STOPS = 4  # else only so many are: those with the lowest bounds
MOST_CHOICES = 128  # past this many plain layouts, a stop is like one end on all axes but one
MOST_LEGS = 2_000  # past this many, the best detour so far is taken, and the plan says so


class Legs(Protocol):
    """Whoever plans the direct routes."""

    def leg(self, src: Layout, dst: Layout, below: int) -> Route | None:
        """Return the direct route of a pair, if it costs less than `below`."""

    def knows(self, src: Layout, dst: Layout) -> bool:
        """Tell whether asking for that leg would take no search."""

    def floor(self, src: Layout, dst: Layout) -> int:
        """Return a pair's floor in bytes."""


class Detours:
    """The stops of one pair. With `even`, a detour may have no shard larger than the ends'."""

    def __init__(
        self, src: Layout, dst: Layout, rounded: Rounded, legs: Legs, *, even: bool
    ) -> None:
        self._src, self._dst, self._rounded, self._legs, self._even = src, dst, rounded, legs, even
        start, target = rounded.state(src), rounded.state(dst)
        assert start is not None and target is not None
        self._start, self._target, self._request = start, target, rounded.market.request
        self._largest = max(map(_shard, (src, dst)))

    def _promising(self, stops: list[State], limit: int, most: int) -> list[tuple[int, int, State]]:
        """Return stops, each after the least cost of a detour through it, and of getting there."""
        least, start, target, found = self._rounded.least, self._start, self._target, []
        for stop in stops:
            if (rest := least(stop, target)) < limit and rest + (way := least(start, stop)) < limit:
                found.append((way + rest, way, stop))
        found = sorted(found, key=lambda entry: entry[:2])[:most]
        if self._request.topology:
            return found
        # In bytes, what is left to gain is in how the cuts round, and only real floors see that.
        real, floor = [], self._legs.floor
        for hope, way, stop in found:
            if _shard(layout := self._layout(stop)) <= self._largest:
                rest = max(hope - way, floor(layout, self._dst))
                if way + rest < limit:
                    there = max(way, floor(self._src, layout))
                    real.append((there + rest, there, stop))
        return [entry for entry in real if entry[0] < limit]

    def improved(self, direct: Route) -> Route:
        """Return the cheapest detour, or the direct route if none is clearly cheaper."""
        least, start, target = self._rounded.least, self._start, self._target
        limit = direct.cost * TOLERANCE.denominator // TOLERANCE.numerator
        if start == target or least(start, target) >= limit:
            return direct
        (plain, every), order = self._stops(), itertools.count()
        stops = self._promising(plain, limit, len(plain) if every else FEW_STOPS)
        many_legs = self._request.topology is not None or self._src.ndim <= 2
        ahead = {start: 0} | {stop: way for _, way, stop in stops}
        # An entry is a stop, the next one, and the legs from there. The leg between the two counts
        # at its lower bound until the entry gets to the front, and only then is it planned.
        queue: list[tuple[int, int, State, State | None, int, tuple[Route, ...]]] = [
            (hope, next(order), stop, target, 0, ()) for hope, _, stop in stops
        ]
        heapq.heapify(queue)
        # The bounds of two stops may differ by more than the leg between them, so a stop can turn
        # up again with a cheaper way onward. `onward` has the cheapest so far.
        onward, best, tried = dict.fromkeys(ahead, limit), direct, 0
        while queue and queue[0][0] < limit:
            _, _, stop, after, spent, legs = heapq.heappop(queue)
            if after is None and spent == onward[stop]:
                # Data is never moved by adding zeros to it, so a Partial that is still to be
                # reduced must have been one all along.
                due = [f for f, held in enumerate(stop) if target[f] != held < 0]
                for earlier in ahead if many_legs else [start]:
                    if earlier == stop or ahead[earlier] + spent >= limit:
                        continue
                    if all(earlier[factor] == stop[factor] for factor in due):
                        hope = ahead[earlier] + least(earlier, stop) + spent
                        heapq.heappush(queue, (hope, next(order), earlier, stop, spent, legs))
            elif after is None or spent + least(stop, after) >= onward[stop]:
                continue
            elif (tried := tried + 1) > MOST_LEGS:
                return best._replace(stopped_early=True)
            elif leg := self._planned(stop, after, min(limit - ahead[stop], onward[stop]) - spent):
                spent, legs = spent + leg.cost, (leg, *legs)
                onward[stop] = spent
                if stop == start:
                    limit, best = spent, Route.joined(legs)
                else:
                    entry = ahead[stop] + spent, -next(order), stop, None, spent, legs
                    heapq.heappush(queue, entry)
        return best._replace(stopped_early=direct.stopped_early)

    def _planned(self, before: State, after: State, below: int) -> Route | None:
        """Return the leg between two stops, if it is allowed and costs less than `below`."""
        rounded, ends = self._rounded, (self._layout(before), self._layout(after))
        if self._legs.knows(*ends) and self._legs.leg(*ends, below) is None:
            return None
        if _shard(ends[0]) > self._largest:
            return None
        # An even search is far quicker than an uneven one, so it goes first to rule the leg out.
        tried_first = self._request.topology and not rounded.is_real
        if tried_first and not rounded.may_cost_less(before, after, below):
            return None
        if (leg := self._legs.leg(*ends, below)) is None or not self._even:
            return leg
        layouts = [ends[0], *[step.layout for step in leg.steps]]
        if not self._dst.partial_axes and max(map(_shard, layouts)) > self._largest:
            return None
        even = all(dim.is_even for layout in layouts for dim in layout.dim_splits)
        return leg if even or self._request.exchange else None

    def _layout(self, stop: State) -> Layout:
        if stop in (self._start, self._target):
            return self._src if stop == self._start else self._dst
        return self._rounded.real_layout(stop, self._src.split)

    def _stops(self) -> tuple[list[State], bool]:
        """Return the other plain layouts that are no larger than the ends, and whether to try all.

        Each axis is replicated, cuts a dim in mesh order, or is Partial as it is at either end.
        Dims that neither end cuts are all alike, so the longest stands for them.
        """
        src, space, ends = self._src, self._rounded.space, (self._start, self._target)
        used = {space.digits[held].dim for end in ends for held in end if held > 0}
        spare = sorted(set(range(src.ndim)) - used, key=lambda dim: -src.shape[dim])
        dims = sorted(used.union(spare[: max(1, 2 - len(used))]))
        axes = [
            [factor for factor, span in enumerate(space.spans) if lo <= span[0] < hi]
            for lo, hi in itertools.pairwise(edges_of(src.mesh))
            if lo < hi
        ]
        # An axis's role is an op, REPLICATED, or 1 more than the dim that it cuts.
        known = [
            [
                held if held <= 0 else space.digits[held].dim + 1
                for held in (end[fs[0]] for fs in axes)
            ]
            for end in ends
        ]
        choices = [
            sorted({REPLICATED, *[dim + 1 for dim in dims], *roles}) for roles in zip(*known)
        ]
        every: Iterable[tuple[int, ...]] = itertools.product(*choices)
        if (count := math.prod(map(len, choices))) > MOST_CHOICES:
            every = dict.fromkeys(
                (*roles[:axis], role, *roles[axis + 1 :])
                for roles in known
                for axis, own in enumerate(choices)
                for role in own
            )
        largest = max(map(space.shard, ends))
        states = [self._rounded.plain_state(roles, axes) for roles in every]
        stops = [stop for stop in states if space.shard(stop) <= largest and stop not in ends]
        return stops, count <= FEW_CHOICES or (src.ndim <= 2 and len(axes) <= 3)


def _shard(layout: Layout) -> int:
    return math.prod(layout.largest_shape)
