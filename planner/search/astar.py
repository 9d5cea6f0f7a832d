"""A* over the states of an even pair on one mesh."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from placements import Layout
from planner.cost.estimate import step_cost
from planner.search.digits import Space, State
from planner.search.every_move import EveryMove
from planner.search.goal import Goal
from planner.search.moves import Move, Moves
from planner.search.pricing import ByTime, ByTraffic
from planner.search.request import Request, Route
from planner.steps.inference import LOCAL_KINDS
from planner.steps.step import Step, priced_step

BUDGET = 4000  # states expanded before the search makes straight for the goal
SMALL_SPACE = 1500  # states; where digits are scarce, a space this small is searched in full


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
        self._pricing = ByTime(goal, request.topology) if request.topology else ByTraffic(goal)
        self._moves = Moves(goal, self._pricing.levels)
        self._largest = space.elements if goal.is_partial else max(map(space.shard, states))
        self._remaining: dict[State, tuple[int, int]] = {}
        self._layouts = dict(zip(states, ends))
        self._stopped_early = False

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

    def best(self) -> Route | None:
        """Return the cheapest route."""
        node = next(self._arrivals(self._moves.regular), None)
        if node is None or (self.cramped and node.cost > self._left(self._start)[0]):
            ops = {want for want in self._goal.target if want < 0}
            every = EveryMove(self._space, ops)
            if every.most_states() <= SMALL_SPACE:
                node = next(self._arrivals(every.regular, rival=node), node)
        return None if node is None else self._route(node)

    def routes(self, visits: int) -> Iterator[Route]:
        """Yield routes, cheapest first, passing through any one state at most `visits` times."""
        return map(self._route, self._arrivals(self._moves.regular, visits=visits))

    def _left(self, state: State) -> tuple[int, int]:
        found = self._remaining.get(state)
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
        queue = [(self._key(root), next(order), root)]
        ceiling = None if rival is None else (rival.cost, rival.exchanged, rival.collectives)
        seen: dict[State, list[tuple[int, bool, int]]] = {}
        expanded = 0
        while queue:
            node = heapq.heappop(queue)[2]
            state, merit = node.move.state, node[:3]
            if _outdone(seen.get(state), merit, visits):
                continue
            if not node.final:
                node = self._priced(node)
                if ceiling is None or self._key(node)[:3] < ceiling:
                    heapq.heappush(queue, (self._key(node), next(order), node))
                continue
            if state == self._goal.target:
                yield node
                continue
            seen.setdefault(state, []).append(merit)
            if (expanded := expanded + 1) == BUDGET:
                if rival is not None:
                    self._stopped_early = True
                    return
                self._stopped_early, ceiling = True, None
                queue = sorted((self._key(node), turn, node) for _, turn, node in queue)
            for child in self._children(node, regular, revisits=visits > 1):
                if not _outdone(seen.get(child.move.state), child[:3], visits):
                    key = self._key(child)
                    if ceiling is None or key[:3] < ceiling:
                        heapq.heappush(queue, (key, next(order), child))

    def _children(
        self, node: _Node, regular: Callable[[State], Iterator[Move]], *, revisits: bool
    ) -> Iterator[_Node]:
        state = node.move.state
        moves = regular(state)
        if self._request.exchange and not node.exchanged:
            moves = itertools.chain(moves, self._moves.exchanges(state))
        passed = {earlier.move.state for earlier in _path(node)} if revisits else ()
        for move in moves:
            grows = move.kind == "all_gather" and self._space.shard(move.state) > self._largest
            if not grows and move.state not in passed:
                cost, final = self._pricing.price(state, move)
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
            return priced_step(move.kind, *ends, tiers, traffic)
        return Step(move.kind, *ends, tiers)

    def _priced(self, node: _Node) -> _Node:
        assert node.parent is not None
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
