"""A* over the states of an even pair on one mesh."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from placements import Layout
from planner.cost.estimate import step_cost
from planner.search.even.bounds import Goal
from planner.search.even.class_moves import Move, Moves
from planner.search.even.partial_moves import AVG, may_overflow
from planner.search.even.pricing import ByTime, ByTraffic
from planner.search.even.states import REPLICATED, Space, State
from planner.search.even.subset_moves import WideMoves
from planner.search.request import Request, Route
from planner.steps.inference import LOCAL_KINDS
from planner.steps.step import Step, priced_step

# Both count moves tried. Past BUDGET the search makes straight for the goal; past SECOND_LOOK the
# wider search leaves the plan that it was trying to beat. Either way the plan says so.
BUDGET = 12_000
SECOND_LOOK = 4_000
GIVE_UP = 24_000  # the caller then goes by way of simpler layouts
FEW_FACTORS = 3  # a mesh across nodes gets the second look if it has no more prime factors


class _Node(NamedTuple):
    cost: int
    exchanged: bool
    collectives: int
    depth: int
    move: Move
    parent: _Node | None
    final: bool = True  # if not, the cost has only a lower bound for the last move


class EvenSearch:
    """The search for one pair. Nothing in it loops over ranks unless there is a topology."""

    def __init__(
        self, space: Space, states: list[State], ends: tuple[Layout, Layout], request: Request
    ) -> None:
        self._space, self._request = space, request
        self._start, target = states
        self._ends = ends
        self._goal = goal = Goal(space, target)
        goal.regular_only = not request.exchange
        goal.as_replicas = REPLICATED if AVG in self._start else AVG
        self._pricing = ByTime(goal, request.topology) if request.topology else ByTraffic(goal)
        self._moves = Moves(goal, self._pricing.levels)
        self._largest = space.elements if goal.is_partial else max(map(space.shard, states))
        self._remaining: dict[State, tuple[int, int]] = {}
        self._layouts = dict(zip(states, ends))
        self._stopped_early = False
        self._work = 0
        self._custom_kinds = {custom.kind for custom in request.collectives}
        self._bounded = True
        # With nothing to reduce, one exchange from the source has the least possible traffic.
        self._direct_is_best = not request.topology and min(self._start + target, default=0) >= 0

    @classmethod
    def between(cls, src: Layout, dst: Layout, request: Request) -> EvenSearch | None:
        """Return the search, if the two layouts are even and on one mesh."""
        found = Space.around(src, dst)
        return None if found is None else cls(*found, (src, dst), request)

    @property
    def floor_bytes(self) -> int | None:
        """The floor, where it has a closed form."""
        floor = self._goal.floor(self._start)
        return None if floor is None else floor * self._space.dtype.itemsize

    @property
    def cramped(self) -> bool:
        """Whether the search wanted to cut the tensor finer than its shape evenly allows."""
        return self._moves.place.cramped

    def best(self, *, second_look: bool = True) -> Route | None:
        """Return the cheapest route."""
        node = next(self._arrivals(self._moves.regular), None)
        ops = {held for held in self._start + self._goal.target if held < 0}
        irregular = self.cramped or len(set(self._space.radices)) > 1 or len(ops) > 1
        irregular |= any(self._pricing.levels) and len(self._start) <= FEW_FACTORS
        if node is None or (irregular and second_look and not self._stopped_early):
            self._goal.regular_only = True
            self._remaining.clear()
            wide = WideMoves(self._goal, links_differ=any(self._pricing.levels))
            node = next(self._arrivals(wide.regular, rival=node), node)
        if node is not None and self._custom_kinds:  # their costs may be below any bound
            self._bounded = False
            node = next(self._arrivals(self._moves.regular, rival=node), node)
        return None if node is None else self._route(node)

    def routes(self, visits: int) -> Iterator[Route]:
        """Yield routes, cheapest first, passing through any one state at most `visits` times."""
        self._direct_is_best = False
        return map(self._route, self._arrivals(self._moves.regular, visits=visits))

    def _left(self, state: State) -> tuple[int, int]:
        found = self._remaining.get(state) if self._bounded else (0, 0)
        if found is None:
            found = self._remaining[state] = self._pricing.remaining(state)
        return found

    def _key(self, node: _Node) -> tuple[int, ...]:
        """Order nodes by the best merit that they could reach, then by how far they have come."""
        cost, steps = self._left(node.move.state)
        if self._stopped_early:
            return cost, node.cost, node.collectives
        steps = min(steps, 1) if node.exchanged else steps
        return node.cost + cost, node.exchanged, node.collectives + steps, -node.cost, node.depth

    def _arrivals(
        self,
        regular: Callable[[State], Iterator[Move]],
        *,
        visits: int = 1,
        rival: _Node | None = None,
    ) -> Iterator[_Node]:
        """Yield the nodes that reach the goal in order of merit, if they beat `rival`."""
        order = itertools.count()
        root = _Node(0, False, 0, 0, Move("", self._start, ()), None)
        queue: list[tuple[tuple[int, ...], int, _Node]] = []
        seen: dict[State, list[tuple[int, bool, int]]] = {}

        def push(node: _Node) -> None:
            if not _outdone(seen.get(node.move.state), node[:3], visits):
                key = self._key(node)
                if rival is None or key[:3] < rival[:3]:
                    heapq.heappush(queue, (key, next(order), node))

        push(root)
        self._work = 0
        while queue:
            node = heapq.heappop(queue)[2]
            state = node.move.state
            if _outdone(seen.get(state), node[:3], visits):
                continue
            if not node.final:
                push(self._priced(node))
            elif state == self._goal.target:
                yield node
            else:
                seen.setdefault(state, []).append(node[:3])
                children = self._children(node, regular, revisits=visits > 1)
                for child in itertools.islice(children, SECOND_LOOK):
                    push(child)
            if rival is not None and self._work >= SECOND_LOOK:
                self._stopped_early = True
                return
            if self._work >= GIVE_UP:
                return
            if self._work >= BUDGET and not self._stopped_early:
                self._stopped_early = True
                queue[:] = sorted((self._key(node), turn, node) for _, turn, node in queue)

    def _children(
        self, node: _Node, regular: Callable[[State], Iterator[Move]], *, revisits: bool
    ) -> Iterator[_Node]:
        state = node.move.state
        moves = regular(state)
        too_late = self._direct_is_best and node.parent is not None
        if not (self._goal.regular_only or node.exchanged or too_late):
            moves = itertools.chain(moves, self._moves.exchanges(state))
        passed = {earlier.move.state for earlier in _path(node)} if revisits else ()
        for move in moves:
            self._work += 1
            if self._space.short_range and may_overflow(state, move.kind, move.state):
                continue
            grows = move.kind == "all_gather" and self._space.shard(move.state) > self._largest
            if not grows and move.state not in passed:
                custom = move.kind in self._custom_kinds
                cost, final = (0, False) if custom else self._pricing.price(state, move)
                yield _Node(
                    node.cost + cost,
                    node.exchanged or move.kind == "exchange",
                    node.collectives + (move.kind not in LOCAL_KINDS),
                    node.depth + 1,
                    move,
                    node,
                    final,
                )

    def _layout(self, state: State) -> Layout:
        if state not in self._layouts:
            self._layouts[state] = self._space.layout(state)
        return self._layouts[state]

    def _step(self, before: State, move: Move) -> Step:
        ends = self._layout(before), self._layout(move.state)
        traffic, final = self._pricing.traffic(before, move)
        tiers = self._request.tiers
        if final and not (tiers and move.kind == "exchange"):
            return self._request.best_form(priced_step(move.kind, *ends, tiers, traffic))
        return Step(move.kind, *ends, tiers)

    def _priced(self, node: _Node) -> _Node:
        assert node.parent is not None
        self._work += 10 + self._space.mesh.size // 256  # this step is priced rank by rank
        cost = step_cost(self._step(node.parent.move.state, node.move), self._request.topology)
        return node._replace(cost=node.parent.cost + cost, final=True)

    def _route(self, node: _Node) -> Route:
        root, *path = reversed(_path(node))
        states = [root.move.state]
        moves: list[Move] = []
        for later in path:
            if later.move.kind == "slice" and moves and moves[-1].kind == "slice":
                states.pop()
                moves.pop()
            states.append(later.move.state)
            moves.append(later.move)
        steps = tuple([self._step(state, move) for state, move in zip(states, moves)])
        if not steps and self._ends[0] != self._ends[1]:
            steps = (Step("slice", *self._ends, self._request.tiers),)
        return Route(node.cost, steps, self._stopped_early)


def _path(node: _Node | None) -> list[_Node]:
    """Return a node and its ancestors."""
    path = []
    while node is not None:
        path.append(node)
        node = node.parent
    return path


def _outdone(
    earlier: list[tuple[int, bool, int]] | None, merit: tuple[int, bool, int], visits: int
) -> bool:
    return earlier is not None and sum([other <= merit for other in earlier]) >= visits
