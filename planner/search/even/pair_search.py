"""The search for an even pair on one mesh: which passes of A* to run, and their path as steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from placements import Layout, ProcessMesh
from placements.kept import kept
from placements.spans import Span
from planner.cost.floor import floor_bytes
from planner.cost.time_floor import floor_ticks
from planner.search.even.astar import BRIEF_BUDGET, BUDGET, Pass, Path
from planner.search.even.move_table import FEW_FACTORS, PricedSpace, Tables
from planner.search.even.renaming import Renaming
from planner.search.even.states import Space, State, atoms_of, has_mixed_ops, shared_factors
from planner.search.memory import OnDemand
from planner.search.request import Request, Route
from planner.steps.step import Step


class Answer(NamedTuple):
    """What the passes found."""

    path: Path | None
    stopped_early: bool = False
    lacks_spares: bool = False  # whether they wanted to cut the tensor finer than its shape allows


class EvenTensor:
    """A space and its prices. It says in which tables each of its pairs is searched."""

    def __init__(self, space: Space, request: Request) -> None:
        self.space, self.request = space, request
        self.states: dict[Layout, State] = {}
        self._renaming = renaming = Renaming.of(space, request)
        self._fits = OnDemand(renaming.fits) if renaming else {}

    @kept
    def tables(self) -> Tables:
        """The tables of the real states, for the pairs that are not renamed."""
        return Tables(PricedSpace(self.space, self.request))

    def search(self, src: Layout, dst: Layout, exchange: bool) -> EvenSearch:
        """Return the search for two layouts whose states are known."""
        fits = self._renaming and self._fits[self.states[src]] and self._fits[self.states[dst]]
        return EvenSearch(self, src, dst, self._renaming if fits else None, exchange)


class EvenSearches:
    """Makes the searches for pairs of one dtype. With exchanges or without, they share tables."""

    def __init__(self, request: Request) -> None:
        self.request = request if request.exchange else request._replace(exchange=True)
        self._atoms = OnDemand(atoms_of)
        self._tensors: dict[tuple[ProcessMesh, tuple[int, ...], tuple[Span, ...]], EvenTensor] = {}

    def between(self, src: Layout, dst: Layout, exchange: bool) -> EvenSearch | None:
        """Return the search, if the two layouts are even and on one mesh."""
        ends = src, dst
        atoms = self._atoms[src], self._atoms[dst]
        if (spans := shared_factors(ends, atoms, self.request.tiers)) is None:
            return None
        if (tensor := self._tensors.get(key := (src.mesh, src.shape, spans))) is None:
            tensor = self._tensors[key] = EvenTensor(Space(src, src.mesh, spans), self.request)
        for end, found in zip(ends, atoms):
            if end not in tensor.states:
                tensor.states[end] = tensor.space.state(end, found or [])
        return tensor.search(src, dst, exchange)


class EvenSearch:
    """The search for one pair."""

    def __init__(
        self,
        tensor: EvenTensor,
        src: Layout,
        dst: Layout,
        renaming: Renaming | None,
        exchange: bool,
    ) -> None:
        self.tensor, self._ends, self._renaming = tensor, (src, dst), renaming
        self.start, self.target = start, target = tensor.states[src], tensor.states[dst]
        self._tables = (renaming or tensor).tables
        self.priced = self._tables.priced
        self._start, goal, self._order = (
            renaming.renamed(start, target) if renaming else (start, target, ())
        )
        table = self._tables.of(self._start, goal)
        self.table, self._exchange = table if exchange else table.regular, exchange

    @classmethod
    def between(cls, src: Layout, dst: Layout, request: Request) -> EvenSearch | None:
        """Return a search of its own, if the two layouts are even and on one mesh."""
        return EvenSearches(request).between(src, dst, request.exchange)

    @property
    def floor_bytes(self) -> int | None:
        """The plan's `floor_bytes`, if it has a closed form for this pair."""
        floor = self.table.goal.floor(self._start)
        return None if floor is None else floor * self.priced.space.dtype.itemsize

    @property
    def least_cost(self) -> int:
        """A lower bound on the cost of any route, in bytes, or in ticks on a topology."""
        if (topology := self.priced.request.topology) and not self.has_exact_prices:
            return floor_ticks(*self._ends, topology, floor_bytes(*self._ends))
        return self.table.remaining[self._start][0]

    @property
    def has_exact_prices(self) -> bool:
        """Whether A* knows the real cost of each move. In time, that needs digits that all nest."""
        priced = self.priced
        return not priced.request.topology or (priced.pricing.is_exact and priced.space.is_model)

    def settles(self, route: Route) -> bool:
        """Tell whether A*'s route is the plan, with no need to look at real cut points.

        It is not if prices were estimates. With exchanges, it is also not if the search stopped
        early, or if the tensor is so small that an uneven cut might share the work better. Nor is
        it for a Partial target on a topology, which can be made in more ways than A* tries.
        """
        if not route.cost:
            return True
        if not self.has_exact_prices:
            return False
        is_partial_in_time = self.priced.request.topology and self.table.goal.is_partial
        may_miss = is_partial_in_time or not self.tensor.space.has_spares
        in_doubt = route.stopped_early or self.answer().lacks_spares
        return not (self._exchange and (in_doubt or (may_miss and route.cost > self.least_cost)))

    def best(self) -> Route | None:
        """Return the cheapest route."""
        answer = self.answer()
        return answer.path and self._route(answer.path, answer.stopped_early)

    def answer(self, *, second_look: bool = True, growth: int = 1) -> Answer:
        """Return what `best` needs, without making steps. The table keeps it for the next time.

        A shard on the way may be `growth` times that of the larger end.
        """
        key, answers = (self._start, second_look, growth), self.table.answers
        if (found := answers.get(key)) is None:
            found = answers[key] = self._searched(second_look, growth)
        return cast(Answer, found)

    def _searched(self, second_look: bool, growth: int) -> Answer:
        """Run up to three passes. A later one replaces the path only if it finds a better one.

        The first tries class moves. The second, the "second look", tries subset moves where class
        moves may miss the best plan. The third gives custom collectives their chance.
        """
        start, table, request = self._start, self.table, self.priced.request
        bound = table.remaining[start][0]
        run = Pass(table, start, growth=growth)
        path, lacks_spares = next(run.solutions(), None), run.lacks_spares
        may_gain = second_look and not run.stopped_early and self._is_irregular(lacks_spares)
        if may_gain or (path is None and (second_look or not run.stopped_early)):
            subsets = self._tables.of(start, table.goal.target, subsets=True)
            # At the bound only ties are left. With no exchange, the passes are dearer as it is.
            at_bound = path is not None and path.standing[0] == bound
            is_brief = at_bound or not (self._exchange or self.priced.crosses_nodes)
            patience = math.inf if path is None else BRIEF_BUDGET if is_brief else BUDGET
            run = Pass(subsets, start, path and path.standing, run.stopped_early, patience)
            path = next(run.solutions(), path)
        if path is not None and request.collectives:
            run = Pass(table, start, path.standing, run.stopped_early, BUDGET, custom=True)
            path = next(run.solutions(), path)
        # At the bound, a pass that stopped early was only looking for a better tie.
        is_proven = path is not None and path.standing[0] <= bound and not request.collectives
        return Answer(path, run.stopped_early and not is_proven, lacks_spares or run.lacks_spares)

    def _is_irregular(self, lacks_spares: bool) -> bool:
        """Tell whether class moves may miss the best plan of this pair."""
        if has_mixed_ops(self.start + self.target):
            return True
        if self.priced.crosses_nodes:
            return len(self.start) <= FEW_FACTORS
        return lacks_spares or len(set(self.priced.space.radices)) > 1

    def routes(self, visits: int) -> Iterator[Route]:
        """Yield routes, cheapest first, passing through any one state at most `visits` times."""
        run = Pass(self.table, self._start, visits=visits)
        return (self._route(path, run.stopped_early) for path in run.solutions())

    def layouts(self, path: Path) -> list[Layout]:
        """Return the layout before each step of a path, and after the last."""
        start, end = self._ends
        states = [move.state for move in path.steps[:-1]]
        if states and self._renaming:
            states = self._renaming.named_back(self.start, self.target, self._order, states)
        return [start, *map(self.tensor.space.layout, states), end]

    def _route(self, path: Path, stopped_early: bool) -> Route:
        moves, layouts, request = path.steps, self.layouts(path), self.priced.request
        before = [self._start, *[move.state for move in moves]]
        steps = tuple(map(self.priced.step, before, moves, zip(layouts, layouts[1:])))
        if not steps and layouts[0] != layouts[1]:
            steps = (Step("slice", layouts[0], layouts[1], request.tiers),)
        # Only the last pass counts custom collectives, and the path of any pass may use them.
        if request.collectives or not self.has_exact_prices:
            return Route(request.cost_of(steps), steps, stopped_early)
        return Route(path.standing[0], steps, stopped_early)
