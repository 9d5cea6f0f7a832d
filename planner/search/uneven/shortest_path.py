"""The cheapest route through some waypoints, found by pricing as few steps as will do.

Any two waypoints may be one step apart. Each step starts with a guess for its cost. We take the
path that looks cheapest, price its steps exactly, and look again, until that path has no guesses
left. For a 7x5 tensor on x=2,y=2, it ends as

    S(0),P(sum)  --reduce_scatter-->  S(0),S(0)  --exchange-->  S(1),R
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from placements import Layout
from planner.search.request import Request, Route
from planner.search.uneven.guesses import SOURCE, TARGET, Floats, Guesses
from planner.search.uneven.single_steps import SingleSteps

# These limits count the steps that were priced. On a large mesh, each counts for more than one.
BUDGET = 56  # past this, a step is priced only if it promises a clear gain, and the plan says so
GIVE_UP = 88  # past this, only if there is no route without it
_CLEAR_GAIN = 1.15  # past the budget, a guess counts for this many times its size
_LAST_RESORT = 1e40  # and for this many past GIVE_UP, which is more than any priced route costs

Edge = tuple[int, int]  # two waypoints, by their places in the list


def _cheapest_edges(costs: Floats) -> list[Edge]:
    """Return the cheapest path from the source to the target, or [], by Bellman and Ford's way."""
    rest = np.full(len(costs), np.inf)  # the cost from each waypoint to the target
    rest[TARGET] = 0
    onward = np.zeros(len(costs), int)  # the next waypoint on that way
    while True:
        through = costs + rest
        least = through.min(axis=1)
        if not (better := least < rest).any():
            break
        rest[better], onward[better] = least[better], through[better].argmin(axis=1)
    path = [SOURCE]
    while path[-1] != TARGET and rest[SOURCE] < np.inf:
        path.append(int(onward[path[-1]]))
    return list(itertools.pairwise(path))


class ShortestPath:
    """The routes through `waypoints`, of which the first is the source and the second the target.

    `proposed` has the steps that must not be ruled out by a guess, each with its kind or "".
    `known` has those of routes that were found before, which are priced first.
    """

    def __init__(
        self,
        steps: SingleSteps,
        request: Request,
        waypoints: Sequence[Layout],
        proposed: Mapping[tuple[Layout, Layout], str],
        known: Iterable[tuple[Layout, Layout]],
    ) -> None:
        self._steps, self._request, self._proposed = steps, request, proposed
        self._waypoints, self._work = waypoints, 0.0
        self._priced: dict[Edge, Route | None] = {}
        place = {layout: index for index, layout in enumerate(waypoints)}
        guesses = Guesses(waypoints, request).costs()
        for before, after in proposed:
            if before in place and after in place:
                edge = place[before], place[after]
                guesses[edge] = 0 if guesses[edge] == np.inf else guesses[edge]
        # Ties go to fewer exchanges, collectives and steps. So a step adds a trifle to the cost,
        # a collective 20 more, and an exchange 400 more again.
        self._trifle = 1e-10 * guesses[guesses > 0].min(initial=1e30)
        self._guesses = guesses + self._trifle * np.where(guesses > 0, 21, 1)
        self._costs = np.full_like(guesses, np.nan)  # the exact ones
        for before, after in [waypoints[:2], *known]:
            self._price((place[before], place[after]))
        self._work = 0

    @property
    def stopped_early(self) -> bool:
        """Whether the budget has run out, so that a cheaper route may have been passed over."""
        return self._work >= BUDGET

    def _keep(self, edge: Edge, step: Route | None) -> None:
        self._priced[edge], self._costs[edge] = step, np.inf
        if step:
            cost, is_exchange, is_collective, _ = step.merit
            self._costs[edge] = cost + self._trifle * (1 + 20 * is_collective + 400 * is_exchange)

    def _price(self, edge: Edge) -> None:
        ends = self._waypoints[edge[0]], self._waypoints[edge[1]]
        step = self._steps.between(*ends, self._proposed.get(ends, ""), self._request.exchange)
        self._work += (1 + ends[0].mesh.size / 1024) if step and step.cost else 0.5
        self._keep(edge, step)

    def _tried_shortcuts(self, edges: list[Edge]) -> bool:
        """Price the steps that skip part of a path, and tell whether there were any left to price.

        A guess takes it that an exchange leaves the nodes if its factors do. On a small mesh or
        tensor, each node may happen to hold all that it needs.
        """
        if self.stopped_early or not (self._request.topology and self._request.exchange):
            return False
        skips = [(start, end) for (start, _), (_, end) in itertools.combinations(edges, 2)]
        skips = [e for e in skips if e not in self._priced and self._guesses[e] < np.inf]
        for edge in skips:
            self._price(edge)
        return bool(skips)

    def routes(self) -> Iterator[Route]:
        """Yield the cheapest route, then the cheapest without its dearest step, and so on."""
        while True:
            doubt = 1.0
            if self.stopped_early:
                doubt = _CLEAR_GAIN if self._work < GIVE_UP else _LAST_RESORT
            costs = np.where(np.isnan(self._costs), self._guesses * doubt, self._costs)
            if not (edges := _cheapest_edges(costs)):
                return
            guessed = [edge for edge in edges if edge not in self._priced]
            for edge in guessed:
                self._price(edge)
                if self._costs[edge] > self._guesses[edge] * 1.05:
                    break  # another path may look better now
            if not (guessed or self._tried_shortcuts(edges)):
                parts = [step for edge in edges if (step := self._priced[edge])]
                yield Route.joined(parts)._replace(stopped_early=self.stopped_early)
                self._keep(max(edges, key=self._costs.__getitem__), None)
                self._work = 0
