"""A* over the states of an even pair on one mesh.

`EvenSearch` holds what is true of the pair. Each `_Pass` is one run of A* with one set of moves.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from placements import Layout, ProcessMesh
from placements.spans import Span
from planner.cost.estimate import step_cost
from planner.search.even.class_moves import Move
from planner.search.even.move_table import Market, MoveTable
from planner.search.even.states import Atom, Space, State, atoms_of, shared_factors
from planner.search.request import Request, Route
from planner.steps.kinds import KINDS
from planner.steps.step import Step, priced_step

# The first three limits count the moves that one pass has tried.
BUDGET = 12_000  # past this, a pass heads straight for the goal, and the plan says so
SECOND_LOOK = 4_000  # past this, a pass stops trying to beat an earlier plan, and the plan says so
# Across nodes the bounds are looser, so there such a pass has the whole of BUDGET.
GIVE_UP = 24_000  # past this, a pass finds nothing, and the caller goes by way of simpler layouts
FEW_FACTORS = 3  # a mesh across nodes gets the second look if it has no more prime factors
Standing = tuple[int, bool, int]  # what paths compare by: cost, any exchange, then collectives


class _Node(NamedTuple):
    """A path from the source, ending in `move`. Paths compare by their first three fields."""

    cost: int
    exchanged: bool
    collectives: int
    depth: int
    move: Move
    parent: _Node | None
    final: bool = True  # if not, the cost has only a lower bound for the last move


class EvenSearches:
    """Makes the searches for pairs of one dtype under one request, which share their tables."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._atoms: dict[Layout, list[Atom] | None] = {}
        self._markets: dict[tuple[ProcessMesh, tuple[int, ...], tuple[Span, ...]], Market] = {}

    def between(self, src: Layout, dst: Layout) -> EvenSearch | None:
        """Return the search, if the two layouts are even and on one mesh."""
        ends, atoms = (src, dst), []
        for end in ends:
            if (found := self._atoms.get(end)) is None:
                found = self._atoms[end] = atoms_of(end)
            atoms.append(found)
        if (spans := shared_factors(ends, atoms)) is None:
            return None
        if (market := self._markets.get(key := (src.mesh, src.shape, spans))) is None:
            market = self._markets[key] = Market(Space(src, src.mesh, spans), self.request)
        states = []
        for end, found in zip(ends, atoms):
            if (state := market.states.get(end)) is None:
                state = market.states[end] = market.space.state(end, found or [])
            states.append(state)
        return EvenSearch(market, states, ends)


class EvenSearch:
    """The search for one pair: what its passes share, and which passes to run.

    Nothing in it loops over ranks, unless the mesh does not line up with a topology's nodes.
    """

    def __init__(
        self, market: Market, states: list[State], ends: tuple[Layout, Layout] | None = None
    ) -> None:
        self.market, self.space, self.request = market, market.space, market.request
        self.start, self.target = states
        self.table = market.table(*states)
        partial = self.table.goal.is_partial
        self.largest_shard = self.space.elements if partial else max(map(self.space.shard, states))
        self.cramped = False  # whether it wanted to cut the tensor finer than its shape allows
        self._ends = ends

    @classmethod
    def between(cls, src: Layout, dst: Layout, request: Request) -> EvenSearch | None:
        """Return a search that shares nothing, if the two layouts are even and on one mesh."""
        return EvenSearches(request).between(src, dst)

    @property
    def floor_bytes(self) -> int | None:
        """The plan's `floor_bytes`, if it has a closed form for this pair."""
        floor = self.table.goal.floor(self.start)
        return None if floor is None else floor * self.space.dtype.itemsize

    @property
    def has_room(self) -> bool:
        """Whether the tensor can be cut so finely that spare digits seldom run out."""
        return self.space.elements % self.space.mesh.size**2 == 0

    @property
    def least_cost(self) -> int:
        """A lower bound on the cost of any route, in bytes, or in ticks on a topology."""
        return self.table.remaining(self.start)[0]

    def best(self, *, second_look: bool = True, below: int | None = None) -> Route | None:
        """Return the cheapest route, if it costs less than `below`, after up to three passes.

        The first tries class moves. The second, the "second look", tries subset moves where class
        moves may miss the best plan. The third gives custom collectives their chance. A later pass
        replaces the route only if it finds a better one.
        """
        limit = None if below is None else (below, False, 0)
        run = _Pass(self, self.table, limit)
        node = next(run.solutions(), None)
        stuck = node is None and below is None
        if stuck or (second_look and not run.stopped_early and self._is_irregular()):
            subsets = self.market.table(self.start, self.target, subsets=True)
            rival = node[:3] if node else limit
            run = _Pass(self, subsets, rival, run.stopped_early, is_later=not stuck)
            node = next(run.solutions(), node)
        if node is not None and self.request.collectives:
            run = _Pass(self, self.table, node[:3], run.stopped_early, is_later=True, custom=True)
            node = next(run.solutions(), node)
        return None if node is None else self._route(node, run.stopped_early)

    def _is_irregular(self) -> bool:
        """Tell whether class moves may miss the best plan of this pair."""
        if len({held for held in self.start + self.target if held < 0}) > 1:
            return True
        if any(self.market.pricing.levels):  # with more factors, detours take its place
            return len(self.start) <= FEW_FACTORS
        return self.cramped or len(set(self.space.radices)) > 1

    def cost_below(self, limit: int) -> int | None:
        """Return the least cost at which class moves reach the target, if it is under `limit`."""
        node = next(_Pass(self, self.table, (limit, False, 0)).solutions(), None)
        return None if node is None else node.cost

    def routes(self, visits: int) -> Iterator[Route]:
        """Yield routes, cheapest first, passing through any one state at most `visits` times."""
        run = _Pass(self, self.table, visits=visits)
        return (self._route(node, run.stopped_early) for node in run.solutions())

    def _layout(self, state: State) -> Layout:
        if self._ends and state in (self.target, self.start):
            return self._ends[state == self.target]
        return self.space.layout(state)

    def step(self, before: State, move: Move) -> Step:
        """Return a move as a step between real layouts."""
        ends = self._layout(before), self._layout(move.state)
        traffic, final = self.market.pricing.traffic(before, move)
        tiers = self.request.tiers
        if final and not (tiers and KINDS[move.kind].shares_sending):
            return self.request.best_form(priced_step(move.kind, *ends, tiers, traffic))
        return Step(move.kind, *ends, tiers)

    def _route(self, node: _Node, stopped_early: bool) -> Route:
        """Return the steps of a path. Slices that follow one another become one step."""
        legs: list[tuple[State, Move]] = []
        for earlier, later in itertools.pairwise(reversed(_path(node))):
            joins = earlier.move.kind == later.move.kind and KINDS[later.move.kind].is_view
            legs.append((legs.pop()[0] if joins else earlier.move.state, later.move))
        steps = tuple([self.step(*leg) for leg in legs])
        if not steps and self._ends and self._ends[0] != self._ends[1]:
            steps = (Step("slice", *self._ends, self.request.tiers),)
        if self.request.collectives:  # only the last pass counts them, and any pass may use them
            cost = sum([step_cost(step, self.request.topology) for step in steps])
            return Route(cost, steps, stopped_early)
        return Route(node.cost, steps, stopped_early)


@dataclass
class _Pass:
    """One run of A* from the source. It owns its queue and its budget."""

    search: EvenSearch
    table: MoveTable
    rival: Standing | None = None  # what a path must beat
    stopped_early: bool = False  # once a budget is spent, nearness to the goal outranks cost
    is_later: bool = False  # whether an earlier pass has run, so that this one may give up
    # Whether custom collectives count. They may cost less than any bound, so the cost that remains
    # is then taken as 0, as in Dijkstra's search.
    custom: bool = False
    visits: int = 1  # how many paths may go on from one state
    _work: int = 0
    _enough: float = math.inf  # the cost of the best way known, so that dearer paths are dropped

    def solutions(self) -> Iterator[_Node]:
        """Yield the paths that reach the goal, best first.

        A path whose last move has only a lower bound for its price waits in the queue at that
        bound. It is priced exactly, which is slow, only if it gets to the front.
        """
        order, visits, target = itertools.count(), self.visits, self.table.goal.target
        queue: list[tuple[tuple[int, ...], int, _Node]] = []
        seen: dict[State, list[Standing]] = {}
        patience = BUDGET if any(self.search.market.pricing.levels) else SECOND_LOOK
        self._enough = self.rival[0] if self.rival else math.inf

        def outdone(node: _Node) -> bool:
            earlier = seen.get(node.move.state)
            return earlier is not None and sum([other <= node[:3] for other in earlier]) >= visits

        def push(node: _Node) -> None:
            if not outdone(node):
                key = self._key(node)
                if self.rival is None or key[:3] < self.rival:
                    heapq.heappush(queue, (key, next(order), node))

        push(_Node(0, False, 0, 0, Move("", self.search.start, ()), None))
        while queue:
            if outdone(node := heapq.heappop(queue)[2]):
                continue
            if not node.final:
                push(self._priced(node))
            elif node.move.state == target:
                yield node
            else:
                seen.setdefault(node.move.state, []).append(node[:3])
                for child in self._children(node):
                    push(child)
            if self.is_later and self._work >= patience:
                self.stopped_early = True
                return
            if self._work >= GIVE_UP:
                return
            if self._work >= BUDGET and not self.stopped_early:
                self.stopped_early = True
                queue[:] = sorted((self._key(node), turn, node) for _, turn, node in queue)

    def _key(self, node: _Node) -> tuple[int, ...]:
        """Order paths by the best merit that they could reach, then by how far they have come."""
        spent, exchanged, collectives, depth, move, _, _ = node
        cost, steps = (0, 0) if self.custom else self.table.remaining(move.state)
        if self.stopped_early:
            return cost, spent, collectives
        steps = min(steps, 1) if exchanged else steps
        return spent + cost, exchanged, collectives + steps, -spent, depth

    def _may_exchange(self, node: _Node) -> bool:
        """Tell whether an exchange is worth trying next."""
        search = self.search
        if self.table.goal.regular_only:
            return False
        if search.request.topology:  # two exchanges may each have far fewer peers than one
            return True
        # With nothing to reduce, one exchange straight from the source has the least possible
        # traffic. A later one matters only as a runner-up.
        reduces = self.table.goal.is_partial or min(search.start, default=0) < 0
        return not node.exchanged and (not node.depth or reduces or self.visits > 1)

    def _children(self, node: _Node) -> Iterator[_Node]:
        """Yield the path extended by each move that keeps within the largest shard."""
        search, (spent, exchanged, collectives, depth, last, _, _) = self.search, node
        offers, cramped = self.table.offers(last.state, self._may_exchange(node))
        search.cramped |= cramped
        self._work += len(offers)
        passed = {earlier.move.state for earlier in _path(node)} if self.visits > 1 else ()
        customs = {custom.kind for custom in search.request.collectives} if self.custom else ()
        largest, target = search.largest_shard, search.target
        if self.visits == 1 and not self.custom:
            for move, cost, final, _, _, _ in offers:
                if final and move.state == target and spent + cost < self._enough:
                    self._enough = spent + cost
        for move, cost, final, is_exchange, is_collective, grown in offers:
            if move.kind in customs:
                cost, final = 0, False
            if not (spent + cost > self._enough or grown > largest or move.state in passed):
                standing = spent + cost, exchanged or is_exchange, collectives + is_collective
                yield _Node(*standing, depth + 1, move, node, final)

    def _priced(self, node: _Node) -> _Node:
        """Return a path with the exact cost of its last move in place of the lower bound."""
        assert node.parent is not None
        search, leg = self.search, (node.parent.move.state, node.move)
        self._work += 5 + search.space.mesh.size // 256  # this takes arrays over all the ranks
        if (cost := search.market.exact.get(leg)) is None:
            cost = search.market.exact[leg] = step_cost(search.step(*leg), search.request.topology)
        return node._replace(cost=node.parent.cost + cost, final=True)


def _path(node: _Node | None) -> list[_Node]:
    """Return a node and its ancestors."""
    path = []
    while node is not None:
        path.append(node)
        node = node.parent
    return path
