"""The search on real cut points, for the pairs that A* cannot settle by itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from placements import Layout
from placements.kept import kept
from planner.search.even.pair_search import EvenSearches
from planner.search.request import Request, Route, best_of
from planner.search.uneven.recutting import without_idle_cuts
from planner.search.uneven.shortest_path import ShortestPath
from planner.search.uneven.single_steps import SingleSteps
from planner.search.uneven.stand_in import StandInRoute, stand_in_route
from planner.search.uneven.waypoints import MOST_PLAIN, chains_at_ends, plain_layouts


def _is_plain(src: Layout, dst: Layout) -> bool:
    """Tell whether a pair is on one mesh, and cut by rule into runs of several elements."""
    dims = src.dim_splits + dst.dim_splits
    by_rule = all(d.is_contiguous and d.sizes is None and d.length >= 2 * d.blocks for d in dims)
    return by_rule and src.mesh == dst.mesh


class UnevenSearch:
    """The search for one pair. `even` is the route that A* found, if the pair is even."""

    def __init__(
        self,
        src: Layout,
        dst: Layout,
        request: Request,
        steps: SingleSteps,
        stand_ins: EvenSearches,
        even: Route | None = None,
    ) -> None:
        self._src, self._dst, self._request = src, dst, request
        self._steps, self._stand_ins, self._even = steps, stand_ins, even
        self.stopped_early = False  # whether any part ran out of budget, with or without a route

    def _stand_in_toward(self, dst: Layout) -> StandInRoute | None:
        route, stopped_early = stand_in_route(
            self._src, dst, self._stand_ins, self._request.exchange
        )
        self.stopped_early |= stopped_early
        return route

    @kept
    def _guide(self) -> StandInRoute | None:
        """The route of the stand-in. An even pair that has a route of its own needs none."""
        return None if self._even else self._stand_in_toward(self._dst)

    def best(self, floor: int, regular: Callable[[], Route | None]) -> Route | None:
        """Return the best route. None costs less than `floor`, so one at the floor ends the search.

        `regular` gives the plan of `ops="regular"`, to which a plan with exchanges must not lose.
        """
        src, dst, request = self._src, self._dst, self._request
        first = self._even
        if not (first or request.topology):
            first = self._steps.between(src, dst, "", exchange=False)
        if first and first.cost <= floor:
            return first
        guide = self._guide
        followed = guide and self._followed(guide, floor)
        # Ties go to plans with no exchange. Only a plain pair's stand-in shows that none ties.
        at_floor = followed and followed.cost <= floor
        if followed and at_floor and (_is_plain(src, dst) or not followed.has_exchange):
            return followed
        known = [route for route in (self._even, followed, regular()) if route]
        may_gain = self.stopped_early or request.collectives
        is_vouched_for = guide and followed and not may_gain and guide.vouches_for(followed)
        if is_vouched_for or any(route.cost <= floor for route in known):
            return best_of(*known)
        waypoints = self._through_waypoints(known)
        found = next(waypoints.routes(), None)
        self.stopped_early |= waypoints.stopped_early
        return best_of(*known, found)

    def routes(self) -> Iterator[Route]:
        """Yield routes through the pair's waypoints, the cheapest first."""
        return self._through_waypoints([]).routes()

    def _followed(self, guide: StandInRoute, floor: int) -> Route | None:
        """Return the stand-in's route on the real tensor, or one exchange that is at the floor."""
        if floor and guide.has_exchange:
            direct = self._steps.between(self._src, self._dst, "", exchange=True)
            if direct and direct.cost <= floor:
                return direct
        return self._steps.along([*guide.from_src[:-1], self._dst], guide.kinds)

    def _through_waypoints(self, known: list[Route]) -> ShortestPath:
        """Collect the waypoints, those of the `known` routes among them, and the steps proposed."""
        src, dst, request = self._src, self._dst, self._request
        chains = list(chains_at_ends(src, dst, request.tiers))
        proposed = {step: "" for chain in chains for step in itertools.pairwise(chain)}
        guides = [self._guide]
        if request.exchange and (simpler := without_idle_cuts(dst)) != dst:
            guides.append(self._stand_in_toward(simpler))
        for guide in filter(None, guides):
            sides = guide.from_src, guide.to_dst, guide.by_rule
            for one, other in itertools.product(sides, repeat=2):
                proposed.update(zip(zip(one, other[1:]), guide.kinds))
            chains[:0] = sides
        # Without exchanges, few steps join plain layouts that are far from the ends.
        count = MOST_PLAIN if request.exchange else MOST_PLAIN // 4
        plain = itertools.islice(plain_layouts(src, dst), count)
        waypoints = filter(self._is_allowed, itertools.chain(*chains, plain))
        taken = {(step.before, step.layout): step.kind for route in known for step in route.steps}
        layouts = list(dict.fromkeys([src, dst, *itertools.chain(*taken), *waypoints]))
        return ShortestPath(self._steps, request, layouts, proposed | taken, taken)

    def _is_allowed(self, layout: Layout) -> bool:
        """Tell whether a layout keeps what is promised of an even pair's plan."""
        if not self._even:
            return True
        if not (self._request.exchange or all(dim.is_even for dim in layout.dim_splits)):
            return False
        largest = max(self._src.largest_size, self._dst.largest_size)
        return bool(self._dst.partial_axes) or layout.largest_size <= largest
