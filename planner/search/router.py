"""Find the route for a pair: by A* alone if that is exact, and else through waypoints."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from placements import Layout
from placements.kept import kept
from planner.cost.floor import floor_bytes
from planner.search.even.pair_search import EvenSearches
from planner.search.request import Request, Route, best_of
from planner.search.uneven.single_steps import SingleSteps
from planner.steps.step import Step

if TYPE_CHECKING:
    from planner.search.uneven.pair_search import UnevenSearch


class Router:
    """Routes between the layouts of one tensor, under one request.

    It keeps what its searches work out, so the more pairs it is asked, the less each one takes.
    An answer never depends on what was asked before.
    """

    def __init__(self, request: Request) -> None:
        self.request, self._steps, self._even = request, SingleSteps(request), EvenSearches(request)
        self.floors: dict[tuple[Layout, Layout], int] = {}  # those that the searches came by

    def best(self, src: Layout, dst: Layout) -> Route | None:
        """Return the route of the cheapest plan. With `ops="any"` there always is one."""
        route, stopped_early = self._searched(src, dst)
        route = route or self._by_way_of_whole_dims(src, dst)
        if route and stopped_early:
            route = route._replace(stopped_early=True)
        return self._with_collectives(src, dst, route) if self.request.collectives else route

    def _with_collectives(self, src: Layout, dst: Layout, route: Route | None) -> Route | None:
        """Return a route, or the best one of built-in steps if custom collectives make it better.

        Bounds and guesses say nothing of custom collectives, so a search with them may stray.
        """
        plain = self._plain.best(src, dst)
        if route is None or plain is None:
            return route or plain
        steps = tuple(map(self.request.best_form, plain.steps))
        stopped_early = route.stopped_early or plain.stopped_early
        return best_of(route, Route(self.request.cost_of(steps), steps, stopped_early))

    def alternatives(self, src: Layout, dst: Layout, count: int) -> Iterable[Route]:
        """Return the pair's routes, cheapest first, and enough of them for `count` plans."""
        if search := self._even.between(src, dst, self.request.exchange):
            return itertools.islice(search.routes(visits=count), 20 * count)
        return itertools.islice(self._uneven(src, dst, None).routes(), 20 * count)

    @kept
    def _plain(self) -> Router:
        return Router(self.request._replace(collectives=()))

    @kept
    def _stand_ins(self) -> EvenSearches:
        """A stand-in has other sizes than the real tensor, so custom collectives stay out of it."""
        if self.request.collectives:
            return EvenSearches(self.request._replace(collectives=()))
        return self._even

    @kept
    def _regular(self) -> Router:
        """The router for `ops="regular"`, which shares the steps and moves that are priced here."""
        router = Router(self.request._replace(exchange=False))
        router._steps, router._even, router.floors = self._steps, self._even, self.floors
        return router

    def _uneven(self, src: Layout, dst: Layout, even: Route | None) -> UnevenSearch:
        # Imported here, so that a process that plans only even pairs starts faster.
        from planner.search.uneven.pair_search import UnevenSearch

        return UnevenSearch(src, dst, self.request, self._steps, self._stand_ins, even)

    def _searched(self, src: Layout, dst: Layout) -> tuple[Route | None, bool]:
        """Return a route, if one is found, and whether a search ran out of budget.

        An even pair on one mesh goes to A*. What that does not settle goes on to waypoints.
        """
        if src == dst:
            return Route(0, ()), False
        search = self._even.between(src, dst, self.request.exchange) if src.nbytes else None
        route, floor = (search.best(), search.floor_bytes) if search else (None, None)
        if floor is not None:
            self.floors[src, dst] = floor
        if search and route and search.settles(route):
            return route, route.stopped_early
        if (floor := self.floors.get((src, dst))) is None:
            floor = self.floors[src, dst] = floor_bytes(src, dst)
        if not src.nbytes or (not floor and src.equivalent(dst)):
            return Route(0, (Step("slice", src, dst, self.request.tiers),)), False

        def regular() -> Route | None:
            return self._regular.best(src, dst) if self.request.exchange else None

        uneven, least = self._uneven(src, dst, route), 0 if self.request.topology else floor
        if (route := uneven.best(least, regular)) and route.cost <= least:
            return route._replace(stopped_early=False), False  # none can be cheaper
        return route, uneven.stopped_early or bool(search and search.answer().stopped_early)

    def _by_way_of_whole_dims(self, src: Layout, dst: Layout) -> Route | None:
        """Return a route that makes some dims whole and cuts them again, as a last resort.

        Without an exchange, that is the only way between cut points that do not nest. Three ways
        are tried, smallest shards first: move the axes of those dims to another dim for a while,
        gather those dims, or gather the whole tensor.
        """
        from planner.search.uneven.recutting import gathered, parked
        from planner.search.uneven.stand_in import awkward_dims

        awkward = awkward_dims(src, dst)
        ways = [[parked(src, awkward)], [gathered(src, awkward), gathered(dst, awkward)]]
        ways.append([gathered(end, range(src.ndim)) for end in (src, dst)])
        for layouts in ways:
            parts = []
            for before, after in itertools.pairwise([src, *layouts, dst]):
                part, stopped_early = self._searched(before, after)
                if part is None:
                    break
                parts.append(part._replace(stopped_early=stopped_early))
            else:
                return Route.joined(parts)
        return None
