"""The search for pairs that are uneven or on two meshes.

A route is a head of regular steps from the source, a bridge of at most one step, and a tail of
regular steps to the target. The bridge may be an exchange, which can join any two layouts. For a
7x5 tensor on x=2,y=2, the best route has a head, a bridge and no tail:

    S(0),P(sum)  --reduce_scatter-->  S(0),S(0)  --exchange-->  S(1),R

Every step is checked against the real cut points and priced exactly.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from placements import Layout
from placements.holdings import addend_counts
from planner.cost.estimate import step_cost
from planner.errors import PlanError
from planner.search.request import Merit, Request, Route
from planner.search.uneven.heads_and_tails import heads, tails
from planner.search.uneven.stand_in import stand_in_route
from planner.steps.inference import exchange_action
from planner.steps.kinds import KINDS
from planner.steps.step import Step, regular_step


class BridgeSearch:
    """The heads and tails of one pair, and the routes that they make.

    With `stand_in`, the best route of the pair's even stand-in adds heads and tails of its own.
    """

    def __init__(self, src: Layout, dst: Layout, request: Request, *, stand_in: bool) -> None:
        self._request = request
        self._heads, self._tails = {src: [Route(0, ())]}, {dst: [Route(0, ())]}
        self._stopped_early = False
        for layouts in heads(src, dst, request.tiers):
            self._add(self._heads, layouts, [], backwards=False)
        for layouts in tails(src, dst, request.tiers):
            self._add(self._tails, layouts, [], backwards=True)
        for exchange in sorted({False, request.exchange}) if stand_in else ():
            if route := stand_in_route(src, dst, request._replace(exchange=exchange)):
                self._stopped_early |= route.stopped_early
                self._add(self._heads, route.from_src, route.kinds, backwards=False)
                self._add(self._tails, route.to_dst[::-1], route.kinds[::-1], backwards=True)

    def _add(
        self,
        found: dict[Layout, list[Route]],
        layouts: Sequence[Layout],
        kinds: Sequence[str],
        *,
        backwards: bool,
    ) -> None:
        """Record in `found` the route along `layouts` to each of them, while regular steps exist.

        For [a, b, c] that is a -> b under b, and a -> b -> c under c. If `backwards`, a is the
        target, and the routes are b -> a and c -> b -> a.
        """
        cost, steps = 0, []
        for (near, far), kind in zip(itertools.pairwise(layouts), kinds or itertools.repeat("")):
            step = self._regular(*((far, near) if backwards else (near, far)), kind)
            if step is None:
                return
            cost += step_cost(step, self._request.topology)
            steps.append(step)
            route = Route(cost, tuple(reversed(steps) if backwards else steps))
            if route not in found.setdefault(far, []):
                found[far].append(route)

    def _regular(self, before: Layout, after: Layout, kind: str = "") -> Step | None:
        """Return the one regular step between two layouts, if there is a safe one."""
        # `regular_step` does not look for an all_to_all within one dim. The stand-in may name one.
        if kind and KINDS[kind].scatters and KINDS[kind].gathers:
            try:
                step = Step(kind, before, after, self._request.tiers)
                if step.traffic_bytes:
                    return self._request.best_form(step)
            except PlanError:
                pass
        found = regular_step(before, after, self._request.tiers)
        return None if found is None or found.may_overflow else self._request.best_form(found)

    def _bridges(self, before: Layout, after: Layout) -> Iterator[tuple[Step, ...]]:
        """Yield the ways to join a head to a tail: no step, a regular step, or an exchange."""
        if before == after:
            yield ()
            return
        if step := self._regular(before, after):
            yield (step,)
        # In bytes, an exchange never beats the one collective that does the same.
        wanted = step is None or (self._request.topology is not None and not step.is_local)
        if self._request.exchange and wanted and exchange_action(before, after):
            exchange = Step("exchange", before, after, self._request.tiers)
            if not exchange.may_overflow:
                yield (exchange,)

    def _least(self, before: Layout, after: Layout) -> int:
        """Return a quick lower bound on the cost of a bridge."""
        if self._request.topology or after.partial_axes:
            return 0
        old, new = (math.prod(side.largest_shape) for side in (before, after))
        addends = math.prod(count for _, count in addend_counts(before))
        could_all_reduce = addends > 1 and old == new
        return (new if could_all_reduce else addends * new - min(old, new)) * before.dtype.itemsize

    def routes(self, *, every: bool = False) -> list[Route]:
        """Return routes, best first.

        Pricing a bridge is slow, so heads and tails are paired in order of the best that they could
        do. Unless `every`, this stops once no pairing can beat the best route so far.
        """
        pairs = [
            (self._hope(before, after, head, tail), before, after, head, tail)
            for before, ways_from in self._heads.items()
            for after, ways_to in self._tails.items()
            for head, tail in itertools.product(ways_from, ways_to)
        ]
        found: list[Route] = []
        for hope, before, after, head, tail in sorted(pairs, key=lambda pair: pair[0]):
            if found and hope >= found[0].merit and not every:
                break
            for bridge in self._bridges(before, after):
                cost = head.cost + tail.cost
                cost += sum(step_cost(step, self._request.topology) for step in bridge)
                route = Route(cost, head.steps + bridge + tail.steps, self._stopped_early)
                bisect.insort(found, route, key=lambda route: route.merit)
        return found

    def _hope(self, before: Layout, after: Layout, head: Route, tail: Route) -> Merit:
        """Return the best merit that a head and a tail could have once they are joined."""
        least = self._least(before, after)
        _, _, collectives, steps = Route(0, head.steps + tail.steps).merit
        cost = head.cost + least + tail.cost
        return cost, False, collectives + (least > 0), steps + (before != after)
