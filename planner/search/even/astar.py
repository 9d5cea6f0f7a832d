"""A* over the states of an even pair on one mesh.

`EvenSearch` holds what is true of the pair. Each `_Pass` is one run of A* with one set of moves.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from placements import Layout
from planner.cost.estimate import step_cost
from planner.search.even.bounds import Goal
from planner.search.even.class_moves import ClassMoves, Move
from planner.search.even.partial_moves import AVG, may_overflow
from planner.search.even.pricing import ByTime, ByTraffic
from planner.search.even.states import REPLICATED, Space, State
from planner.search.even.subset_moves import SubsetMoves
from planner.search.request import EXCHANGES, Request, Route
from planner.steps.kinds import KINDS, LOCAL_KINDS
from planner.steps.step import Step, priced_step

# The first three limits count the moves that one pass has tried.
BUDGET = 12_000  # past this, a pass heads straight for the goal, and the plan says so
SECOND_LOOK = 4_000  # past this, a pass stops trying to beat an earlier plan, and the plan says so
GIVE_UP = 24_000  # past this, a pass finds nothing, and the caller goes by way of simpler layouts
FEW_FACTORS = 3  # a mesh across nodes gets the second look if it has no more prime factors
_GROWING = {name for name, kind in KINDS.items() if kind.gathers and not kind.scatters}


class _Node(NamedTuple):
    """A path from the source, ending in `move`. Paths compare by their first three fields."""

    cost: int
    exchanged: bool
    collectives: int
    depth: int
    move: Move
    parent: _Node | None
    final: bool = True  # if not, the cost has only a lower bound for the last move


class EvenSearch:
    """The search for one pair: what its passes share, and which passes to run.

    Nothing in it loops over ranks unless there is a topology.
    """

    def __init__(
        self, space: Space, states: list[State], ends: tuple[Layout, Layout], request: Request
    ) -> None:
        self.space, self.request, self._ends = space, request, ends
        self.start, target = states
        self._goal = goal = Goal.of(space, target)._replace(
            regular_only=not request.exchange, as_replicas=REPLICATED if AVG in self.start else AVG
        )
        self.pricing = ByTime(space, request.topology) if request.topology else ByTraffic(space)
        self.class_moves = ClassMoves(goal, self.pricing.levels)
        self.largest_shard = space.elements if goal.is_partial else max(map(space.shard, states))
        self.custom_kinds = {custom.kind for custom in request.collectives}
        self._layouts = dict(zip(states, ends))

    @classmethod
    def between(cls, src: Layout, dst: Layout, request: Request) -> EvenSearch | None:
        """Return the search, if the two layouts are even and on one mesh."""
        found = Space.around(src, dst)
        return None if found is None else cls(*found, (src, dst), request)

    @property
    def floor_bytes(self) -> int | None:
        """The plan's `floor_bytes`, if it has a closed form for this pair."""
        floor = self._goal.floor(self.start)
        return None if floor is None else floor * self.space.dtype.itemsize

    @property
    def least_cost(self) -> int:
        """A lower bound on the cost of any route, in bytes, or in ticks on a topology."""
        return self.pricing.remaining(self._goal, self.start)[0]

    @property
    def cramped(self) -> bool:
        """Whether the search wanted to cut the tensor finer than its shape evenly allows."""
        return self.class_moves.choose.cramped

    def best(self, *, second_look: bool = True) -> Route | None:
        """Return the cheapest route, after up to three passes.

        The first tries class moves. The second, the "second look", tries subset moves where class
        moves may miss the best plan. The third gives custom collectives their chance. A later pass
        replaces the route only if it finds a better one.
        """
        goal, links_differ = self._goal, any(self.pricing.levels)
        run = _Pass(self, goal, self.class_moves)
        node = next(run.solutions(), None)
        ops = {held for held in self.start + goal.target if held < 0}
        irregular = self.cramped or len(set(self.space.radices)) > 1 or len(ops) > 1
        irregular |= links_differ and len(self.start) <= FEW_FACTORS
        if node is None or (irregular and second_look and not run.stopped_early):
            goal = goal._replace(regular_only=True)
            moves = SubsetMoves(goal, links_differ=links_differ)
            run = _Pass(self, goal, moves, node, run.stopped_early)
            node = next(run.solutions(), node)
        if node is not None and self.custom_kinds:  # their costs may be below any bound
            run = _Pass(self, goal, self.class_moves, node, run.stopped_early, bounded=False)
            node = next(run.solutions(), node)
        return None if node is None else self._route(node, run.stopped_early)

    def routes(self, visits: int) -> Iterator[Route]:
        """Yield routes, cheapest first, passing through any one state at most `visits` times."""
        run = _Pass(self, self._goal, self.class_moves, visits=visits)
        return (self._route(node, run.stopped_early) for node in run.solutions())

    def _layout(self, state: State) -> Layout:
        if state not in self._layouts:
            self._layouts[state] = self.space.layout(state)
        return self._layouts[state]

    def step(self, before: State, move: Move) -> Step:
        """Return a move as a step between real layouts."""
        ends = self._layout(before), self._layout(move.state)
        traffic, final = self.pricing.traffic(before, move)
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
        if not steps and self._ends[0] != self._ends[1]:
            steps = (Step("slice", *self._ends, self.request.tiers),)
        return Route(node.cost, steps, stopped_early)


@dataclass
class _Pass:
    """One run of A* from the source. It owns its queue, its budget and its cache of bounds."""

    search: EvenSearch
    goal: Goal
    moves: ClassMoves | SubsetMoves
    rival: _Node | None = None  # an earlier pass's best path, which this one must beat
    stopped_early: bool = False  # once a budget is spent, nearness to the goal outranks cost
    bounded: bool = True  # if not, the cost that remains counts as 0, as in Dijkstra's search
    visits: int = 1  # how many paths may go on from one state
    _work: int = 0
    _remaining: dict[State, tuple[int, int]] = field(default_factory=dict)

    def solutions(self) -> Iterator[_Node]:
        """Yield the paths that reach the goal, best first.

        A path whose last move has only a lower bound for its price waits in the queue at that
        bound. It is priced exactly, which is slow, only if it gets to the front.
        """
        order, rival, visits = itertools.count(), self.rival, self.visits
        queue: list[tuple[tuple[int, ...], int, _Node]] = []
        seen: dict[State, list[tuple[int, bool, int]]] = {}

        def outdone(node: _Node) -> bool:
            earlier = seen.get(node.move.state)
            return earlier is not None and sum([other <= node[:3] for other in earlier]) >= visits

        def push(node: _Node) -> None:
            if not outdone(node):
                key = self._key(node)
                if rival is None or key[:3] < rival[:3]:
                    heapq.heappush(queue, (key, next(order), node))

        push(_Node(0, False, 0, 0, Move("", self.search.start, ()), None))
        while queue:
            if outdone(node := heapq.heappop(queue)[2]):
                continue
            if not node.final:
                push(self._priced(node))
            elif node.move.state == self.goal.target:
                yield node
            else:
                seen.setdefault(node.move.state, []).append(node[:3])
                for child in itertools.islice(self._children(node), SECOND_LOOK):
                    push(child)
            if rival is not None and self._work >= SECOND_LOOK:
                self.stopped_early = True
                return
            if self._work >= GIVE_UP:
                return
            if self._work >= BUDGET and not self.stopped_early:
                self.stopped_early = True
                queue[:] = sorted((self._key(node), turn, node) for _, turn, node in queue)

    def _key(self, node: _Node) -> tuple[int, ...]:
        """Order paths by the best merit that they could reach, then by how far they have come."""
        state = node.move.state
        if (left := self._remaining.get(state) if self.bounded else (0, 0)) is None:
            left = self._remaining[state] = self.search.pricing.remaining(self.goal, state)
        cost, steps = left
        if self.stopped_early:
            return cost, node.cost, node.collectives
        steps = min(steps, 1) if node.exchanged else steps
        return node.cost + cost, node.exchanged, node.collectives + steps, -node.cost, node.depth

    def _may_exchange(self, node: _Node) -> bool:
        """Tell whether an exchange is worth trying next. A path has at most one."""
        if self.goal.regular_only or node.exchanged:
            return False
        # With nothing to reduce, one exchange straight from the source has the least possible
        # traffic. A later one matters only for time, or as a runner-up.
        reduces = self.goal.is_partial or min(self.search.start, default=0) < 0
        return not node.depth or reduces or self.visits > 1 or bool(self.search.request.topology)

    def _children(self, node: _Node) -> Iterator[_Node]:
        """Yield the path extended by each move that is safe, and keeps within the largest shard."""
        search, space, state = self.search, self.search.space, node.move.state
        moves = self.moves.regular(state)
        if self._may_exchange(node):
            moves = itertools.chain(moves, search.class_moves.exchanges(state))
        passed = {earlier.move.state for earlier in _path(node)} if self.visits > 1 else ()
        for move in moves:
            self._work += 1
            if space.short_range and may_overflow(state, move.kind, move.state):
                continue
            too_large = move.kind in _GROWING and space.shard(move.state) > search.largest_shard
            if not too_large and move.state not in passed:
                custom = move.kind in search.custom_kinds
                cost, final = (0, False) if custom else search.pricing.price(state, move)
                exchanged = node.exchanged or move.kind in EXCHANGES
                count = node.collectives + (move.kind not in LOCAL_KINDS)
                yield _Node(node.cost + cost, exchanged, count, node.depth + 1, move, node, final)

    def _priced(self, node: _Node) -> _Node:
        """Return a path with the exact cost of its last move in place of the lower bound."""
        assert node.parent is not None
        self._work += 10 + self.search.space.mesh.size // 256  # this step is priced rank by rank
        step = self.search.step(node.parent.move.state, node.move)
        cost = node.parent.cost + step_cost(step, self.search.request.topology)
        return node._replace(cost=cost, final=True)


def _path(node: _Node | None) -> list[_Node]:
    """Return a node and its ancestors."""
    path = []
    while node is not None:
        path.append(node)
        node = node.parent
    return path
